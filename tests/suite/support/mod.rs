//! What the tests share.

pub mod models;
pub mod server;
pub mod tiny;
