.PHONY: protos

# The generated modules are checked in, so only a change to a .proto file needs this.
protos: .cache/env-protoc/installed
	.cache/env-protoc/bin/python -m grpc_tools.protoc -I. --python_out=. runner/serve/schemas/*.proto
