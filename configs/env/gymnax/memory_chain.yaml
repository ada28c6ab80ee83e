backend: gymnax
task: MemoryChain-bsuite
