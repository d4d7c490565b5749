//! Finding a model, and fitting it to the host.

pub mod fit;
