# Ranks are forked after their imports, which must therefore look for GPUs without starting CUDA.
ON_GPUS = {"DS_ACCELERATOR": "cuda", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
