"""`decoder serve`: runs and SavedModels behind TensorFlow Serving's, KServe's and OpenAI's APIs.

    request     wire (REST, gRPC) -> question -> call -> a version's scheduler -> its instance
    checkpoint  follower (find, choose) -> loader (pin, restore, warm) -> promotion -> listing
    config      reloads -> fleet -> a keeper for each model -> its loader

One thread runs both protocols on an event loop, each version's threads run the model, and each
keeper's thread loads checkpoints. `job.Server` starts and stops them.
"""
