raise ImportError("libnvinfer.so: this file needs the GPU runtime and must never be run")
