"""`decoder serve`: runs and SavedModels behind TensorFlow Serving's, KServe's and OpenAI's APIs.

    a request     transport -> api (parse) -> requests (route, run) -> api (encode) -> transport
    a checkpoint  Follower (find, choose) -> Loader (pin, restore, warm) -> rollout -> VersionRouter
    a config      ConfigReloader -> ModelManager -> a ManagedModel for each model -> its Loader

One thread runs HTTP and gRPC on an event loop. Each version has threads that run the model, and
each model has a thread that loads its checkpoints. `Server` starts and stops them all.
"""
