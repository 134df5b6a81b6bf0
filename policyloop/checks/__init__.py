"""Pure helpers that establish facts for the core: schemas, error classification, scrubbing, fingerprints."""
