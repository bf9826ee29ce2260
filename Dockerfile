# A stand-in for TensorFlow Serving's image. See docs/serve/tensorflow-serving.md.
FROM python:3.11-slim-bookworm

WORKDIR /opt/decoder
COPY requirements/main.txt requirements/
COPY pyproject.toml README.md ./
COPY heartbeat heartbeat
COPY predictor predictor
COPY runner runner
# The compiler is for the dependencies that have no wheel.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && pip install --no-cache-dir --constraint requirements/main.txt '.[s3]' \
    && apt-get purge -y --auto-remove g++ \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /
ENV MODEL_BASE_PATH=/models MODEL_NAME=model
EXPOSE 8500 8501
ENTRYPOINT ["sh", "-c", "exec tensorflow_model_server --port=8500 --rest_api_port=8501 --model_name=\"$MODEL_NAME\" --model_base_path=\"$MODEL_BASE_PATH/$MODEL_NAME\" \"$@\"", "tensorflow_model_server"]
