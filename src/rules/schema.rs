//! The JSON Schema of a rule document.

use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{Schema, json_schema};
use serde_json::{Value, json};

use super::format::Document;

pub fn json_schema() -> Value {
    let settings = SchemaSettings::draft07().with_transform(RecursiveTransform(as_it_is_read));
    let mut schema = settings.into_generator().into_root_schema_for::<Document>();
    schema.insert("title".into(), "Weir rules".into());
    schema.insert("required".into(), json!(["domain"]));
    schema.into()
}

/// The reader is stricter than serde about unknown fields, and more lenient about scalars.
fn as_it_is_read(schema: &mut Schema) {
    if schema.get("properties").is_some() {
        schema.insert("patternProperties".into(), json!({"^x-": {}}));
        schema.insert("additionalProperties".into(), false.into());
    }
    let is_text = |kind: &Value| *kind == "string" || *kind == json!(["string", "null"]);
    if !schema.get("type").is_some_and(is_text) {
        return;
    }
    match schema.get("enum").and_then(Value::as_array) {
        Some(names) => {
            let others = json!({"pattern": any_case(names), "type": ["string"]});
            *schema = json_schema!({"anyOf": [{"enum": names}, others]});
        }
        None => drop(schema.insert(
            "type".into(),
            json!(["string", "number", "boolean", "null"]),
        )),
    }
}

/// JSON Schema has no flag to ignore case.
fn any_case(names: &[Value]) -> String {
    let either = |letter: char| format!("[{letter}{}]", letter.to_ascii_uppercase());
    let names = names.iter().filter_map(Value::as_str);
    let names: Vec<String> = names
        .map(|name| name.chars().map(either).collect())
        .collect();
    format!("^({})[sS]?$", names.join("|"))
}
