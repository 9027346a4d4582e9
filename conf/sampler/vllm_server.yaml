engine: vllm_server
