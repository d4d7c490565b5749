//! What the tests share.

pub mod models;
pub mod tiny;
