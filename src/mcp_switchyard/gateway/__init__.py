"""The pipeline, and the methods that the gateway answers itself."""
