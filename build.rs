//! Compiles `src/proto/` in pure Rust, so that `cargo install` needs no protoc.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

use prost::Message;
use prost_types::field_descriptor_proto::Type;
use prost_types::{DescriptorProto, FieldDescriptorProto};

const FOLDER: &str = "src/proto";
const FROM_ENVOY_TYPES: [(&str, &str); 6] = [
    (".google.protobuf.Struct", "google::protobuf::Struct"),
    (".google.rpc", "google::rpc"),
    (
        ".envoy.config.core.v3.HeaderValueOption",
        "envoy::config::core::v3::HeaderValueOption",
    ),
    (
        ".envoy.service.auth.v3.CheckResponse",
        "envoy::service::auth::v3::CheckResponse",
    ),
    (
        ".envoy.service.auth.v3.DeniedHttpResponse",
        "envoy::service::auth::v3::DeniedHttpResponse",
    ),
    (
        ".envoy.service.auth.v3.OkHttpResponse",
        "envoy::service::auth::v3::OkHttpResponse",
    ),
];
/// Weir makes these afresh for each answer, and a `String` is cheaper to encode.
const ONLY_WRITTEN: [(&str, &str); 2] = [("HeaderValue", "value"), ("RateLimit", "name")];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={FOLDER}");
    let protos = fs::read_dir(FOLDER)?
        .map(|entry| Ok(entry?.path()))
        .collect::<Result<Vec<_>, std::io::Error>>()?;
    let mut protos: Vec<_> = protos
        .into_iter()
        .filter(|path| path.extension().is_some_and(|end| end == "proto"))
        .collect();
    protos.sort();
    let mut set = protox::compile(protos, [FOLDER])?;
    fs::write(
        PathBuf::from(env::var("OUT_DIR")?).join("descriptors.bin"),
        set.encode_to_vec(),
    )?;

    for file in &mut set.file {
        file.source_code_info = None;
        file.message_type.iter_mut().for_each(strings_to_bytes);
    }
    let mut config = prost_build::Config::new();
    for (name, path) in FROM_ENVOY_TYPES {
        config.extern_path(name, format!("::envoy_types::pb::{path}"));
    }
    config
        .bytes(["."])
        .include_file("protos.rs")
        .compile_fds(set)?;
    Ok(())
}

/// Envoy puts a client's raw bytes in `string` fields. A decoder that insists on UTF-8 would fail
/// the call, and Envoy would let the request through. Both types are the same on the wire.
fn strings_to_bytes(message: &mut DescriptorProto) {
    if message
        .options
        .as_ref()
        .is_some_and(|options| options.map_entry())
    {
        if message.field[1].r#type() != Type::String {
            return;
        }
        // A map is a list of pairs on the wire, and a list is cheaper to build.
        message.options = None;
    }
    // An HTTP request has many headers and few matter, so server/ext_authz.rs reads it in place.
    let name = message.name().to_owned();
    let is_raw = |field: &FieldDescriptorProto| {
        let is_only_written = ONLY_WRITTEN.contains(&(&name, field.name()));
        field.r#type() == Type::String && !is_only_written
            || field.type_name().ends_with(".HttpRequest")
    };
    for field in message.field.iter_mut().filter(|field| is_raw(field)) {
        field.set_type(Type::Bytes);
    }
    message.nested_type.iter_mut().for_each(strings_to_bytes);
}
