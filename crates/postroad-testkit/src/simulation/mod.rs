//! A cluster in one thread, replayed exactly from a seed.
