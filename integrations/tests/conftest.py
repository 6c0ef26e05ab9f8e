import os

# Nothing here leaves the machine.
os.environ |= {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")  # Inductor's scalar C++ builds in under half the time.
