"""`fbn-bench unknown`: how many known objects get a label, and how many strangers."""
