//! The messages of `proto/`, as build.rs generates them.

#[allow(dead_code, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/protos.rs"));
}

pub use generated::envoy::config::core::v3 as core;
pub use generated::envoy::extensions::common::ratelimit::v3 as descriptor;
pub use generated::envoy::service::ratelimit::v3 as rls;

/// For reflection and JSON.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
