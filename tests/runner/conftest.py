import pytest


@pytest.fixture(scope="session")
def keras_run(tmp_path_factory):
    """Three epochs' .keras files, Keras's own accuracy of each, and the examples. Only read it."""
    import case_keras

    run = tmp_path_factory.mktemp("keras")
    accuracies = case_keras.train(run, "epoch-{epoch:02d}-{val_loss:.2f}.keras", 3)
    examples = case_keras.write_examples(tmp_path_factory.mktemp("examples") / "dev.jsonl")
    return run, dict(enumerate(accuracies, 1)), examples
