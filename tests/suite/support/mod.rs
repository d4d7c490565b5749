//! What the tests share.

pub mod images;
pub mod models;
pub mod scripted;
pub mod server;
pub mod tiny;
