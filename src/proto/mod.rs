//! The messages that envoy-types cannot give, as build.rs generates them. Each proto says why.

pub mod json;
pub mod wire;

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, MessageDescriptor};

#[allow(dead_code, clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/protos.rs"));
}

pub use generated::envoy::config::core::v3 as core;
pub use generated::envoy::extensions::common::ratelimit::v3 as descriptor;
pub use generated::envoy::service::auth::v3 as authz;
pub use generated::envoy::service::ratelimit::v3 as rls;
pub use generated::etcdserverpb as etcd;

/// For reflection and JSON.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

pub fn message(name: &str) -> MessageDescriptor {
    static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).expect("build.rs wrote them"));
    POOL.get_message_by_name(name)
        .expect("a proto of this folder declares it")
}
