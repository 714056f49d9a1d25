"""How good the answers are: accuracy, average precision, and pictures of both."""
