//! Schemas whose authors have no use for keys that they do not list, and seldom say so.

use serde_json::{Map, Value};

type Schema = Map<String, Value>;

/// Forbids the keys that an object does not list, unless another keyword may add to them.
pub fn close_object(schema: &mut Schema) {
    let Some(listed) = schema.get("properties").and_then(Value::as_object) else { return };
    let required = schema.get("required").and_then(Value::as_array).into_iter().flatten();
    let lists_all = required.filter_map(Value::as_str).all(|key| listed.contains_key(key));
    if lists_all && !is_composed(schema) {
        schema.entry("additionalProperties").or_insert(false.into());
    }
}

/// Forbids unlisted keys at every depth of a JSON Schema, wherever one `properties` lists them all.
pub fn close_objects(schema: &mut Value) {
    // A definition may be one of the parts of a composed object.
    let closes_definitions = !has_composed(schema);
    close_below(schema, closes_definitions);
}

fn close_below(schema: &mut Value, closes_definitions: bool) {
    let close = |inner: &mut Value| close_below(inner, closes_definitions);
    let schema = match schema {
        Value::Array(schemas) => return schemas.iter_mut().for_each(close),
        Value::Object(schema) if !is_composed(schema) => schema,
        Value::Object(schema) => {
            let listed = schema.get_mut("properties").and_then(Value::as_object_mut);
            return listed.into_iter().flat_map(Map::values_mut).for_each(close);
        }
        _ => return,
    };
    close_object(schema);
    for (keyword, inner) in schema {
        match keyword.as_str() {
            "$defs" | "definitions" if !closes_definitions => {}
            "properties" | "patternProperties" | "$defs" | "definitions" => {
                inner.as_object_mut().into_iter().flat_map(Map::values_mut).for_each(close);
            }
            "items" | "prefixItems" | "additionalProperties" | "allOf" | "anyOf" | "oneOf" => {
                close(inner);
            }
            _ => {}
        }
    }
}

/// Whether several schemas describe one value together.
fn is_composed(schema: &Schema) -> bool {
    let parts =
        ["properties", "$ref", "anyOf", "oneOf"].iter().filter(|&&k| schema.contains_key(k));
    parts.count() + schema.get("allOf").and_then(Value::as_array).map_or(0, Vec::len) > 1
}

fn has_composed(value: &Value) -> bool {
    match value {
        Value::Object(fields) => is_composed(fields) || fields.values().any(has_composed),
        Value::Array(items) => items.iter().any(has_composed),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn an_object_is_closed_only_where_it_lists_all_its_keys() {
        let (one, part) = (json!({"properties": {"a": {}}}), json!({"$ref": "#/$defs/one"}));
        for (mut schema, closed) in [
            (json!({"properties": {"a": one, "b": {"items": one}}, "$defs": {"one": one}}), 4),
            (json!({"anyOf": [one, one]}), 2),
            (json!({"allOf": [one, one]}), 0),
            (json!({"properties": {"b": one}, "anyOf": [one]}), 1),
            (json!({"items": {"allOf": [part, one]}, "$defs": {"one": one}}), 0),
            (json!({"properties": {}, "required": ["a"]}), 0),
            (json!({"properties": {}, "additionalProperties": true}), 0),
            (json!({"const": one}), 0),
        ] {
            close_objects(&mut schema);
            let text = schema.to_string();
            assert_eq!(text.matches(r#""additionalProperties":false"#).count(), closed, "{text}");
        }
    }
}
