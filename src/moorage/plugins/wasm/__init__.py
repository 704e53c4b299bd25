"""WebAssembly guests, with the ABI of kube-scheduler-wasm-extension."""
