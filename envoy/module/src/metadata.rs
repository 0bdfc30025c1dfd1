//! Dynamic metadata. A module can set no nested value, so each level is a namespace.

use envoy_types::pb::google::protobuf::Struct;
use envoy_types::pb::google::protobuf::value::Kind;

use crate::envoy::Stream;

pub const NAMESPACE: &str = "weir";

pub fn write(stream: &mut Stream, namespace: &str, metadata: &Struct) {
    for (key, value) in &metadata.fields {
        write_value(stream, namespace, key, value.kind.as_ref());
    }
}

fn write_value(stream: &mut Stream, namespace: &str, key: &str, value: Option<&Kind>) {
    let inner = || format!("{namespace}.{key}");
    match value {
        Some(Kind::StringValue(text)) => stream.set_metadata_text(namespace, key, text),
        Some(Kind::NumberValue(number)) => stream.set_metadata_number(namespace, key, *number),
        Some(Kind::BoolValue(flag)) => stream.set_metadata_flag(namespace, key, *flag),
        Some(Kind::StructValue(fields)) => write(stream, &inner(), fields),
        Some(Kind::ListValue(list)) => {
            for (index, item) in list.values.iter().enumerate() {
                write_value(stream, &inner(), &index.to_string(), item.kind.as_ref());
            }
        }
        Some(Kind::NullValue(_)) | None => {}
    }
}
