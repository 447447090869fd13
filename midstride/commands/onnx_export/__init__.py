"""`export --out policy.onnx`: a greedy policy as an ONNX model, which runs without midstride."""
