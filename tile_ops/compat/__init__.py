"""What rests on the internals of torch and transformers, and on the module paths in old pickles."""
