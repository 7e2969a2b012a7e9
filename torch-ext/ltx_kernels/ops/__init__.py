"""One file for each family of ops: public functions, checks, references, fakes and gradients."""
