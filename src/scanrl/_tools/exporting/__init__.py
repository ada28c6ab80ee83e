"""What `scanrl export` writes: a policy as a function of arrays, and that function in ONNX."""
