"""What is said about runs: the HTML report, diagnoses in plain words, confidence intervals and TensorBoard logs."""
