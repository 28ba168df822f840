//! A fast path for strict JSON: `ansible-inventory --list` repeats every group's variables for every host.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use serde::de::{DeserializeSeed, Deserializer, Error, MapAccess, SeqAccess, Visitor};

use crate::inventory::limits;
use crate::inventory::node::{Data, Map, Node, Origin};

/// `None` for anything unusual or wrong, which the YAML parser then reads or explains.
pub fn parse(text: &str, origin: &Origin) -> Option<Node> {
    let mut builder = Builder { unread: text, origin: origin.line(1), texts: HashMap::new(), values: 0, depth: 0 };
    let mut deserializer = serde_json::Deserializer::from_str(text);
    let node = builder.deserialize(&mut deserializer).ok()?;
    deserializer.end().ok().map(|()| node)
}

/// JSON has no tags, so `ansible-inventory` wraps such values in a mapping.
pub fn mapping(mut map: Map) -> Data {
    let wrapped = map.first().filter(|_| map.len() == 1).and_then(|(key, value)| match key.as_ref() {
        "__ansible_vault" => Some(Data::Vault(value.scalar()?.into())),
        "__ansible_unsafe" => Some(Data::Text(value.scalar()?.into())),
        _ => None,
    });
    map.shrink_to_fit();
    wrapped.unwrap_or_else(|| Data::Map(Arc::new(map)))
}

struct Builder<'de> {
    /// From the last string on, which is where `origin` points.
    unread: &'de str,
    origin: Origin,
    /// Repeated strings share their memory.
    texts: HashMap<&'de str, Data>,
    values: usize,
    depth: usize,
}

impl<'de> Builder<'de> {
    /// serde has no positions, but a borrowed string's address tells where in the file it is.
    fn text(&mut self, text: &'de str) -> Data {
        let distance = text.as_ptr().addr().wrapping_sub(self.unread.as_ptr().addr());
        if let Some((passed, unread)) = self.unread.split_at_checked(distance) {
            self.origin = self.origin.line(self.origin.line as usize + passed.matches('\n').count());
            self.unread = unread;
        }
        self.texts.entry(text).or_insert_with(|| Data::text_or_template(text)).clone()
    }
}

impl<'de> DeserializeSeed<'de> for &mut Builder<'de> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        self.values += 1;
        if self.values > limits::VALUES || self.depth > limits::NESTING {
            return Err(D::Error::custom("over a limit"));
        }
        self.depth += 1;
        let data = deserializer.deserialize_any(&mut *self)?;
        self.depth -= 1;
        Ok(Node::new(&self.origin, data))
    }
}

impl<'de> Visitor<'de> for &mut Builder<'de> {
    type Value = Data;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    fn visit_unit<E>(self) -> Result<Data, E> {
        Ok(Data::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Data, E> {
        Ok(Data::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Data, E> {
        Ok(Data::Int(value))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Data, E> {
        Ok(value.try_into().map_or_else(|_| Data::Text(value.to_string().into()), Data::Int))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Data, E> {
        Ok(Data::Float(value))
    }

    fn visit_borrowed_str<E>(self, text: &'de str) -> Result<Data, E> {
        Ok(self.text(text))
    }

    fn visit_str<E>(self, text: &str) -> Result<Data, E> {
        Ok(Data::text_or_template(text))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut access: A) -> Result<Data, A::Error> {
        let mut items = Vec::new();
        while let Some(item) = access.next_element_seed(&mut *self)? {
            items.push(item);
        }
        Ok(Data::List(items.into()))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut access: A) -> Result<Data, A::Error> {
        let mut map = Map::new();
        while let Some(Node { origin, data: Data::Text(key) | Data::Template(key) }) =
            access.next_key_seed(&mut *self)?
        {
            let Node { data, .. } = access.next_value_seed(&mut *self)?;
            if map.insert(key, Node { origin, data }).is_some() {
                return Err(A::Error::custom("a repeated key"));
            }
        }
        Ok(mapping(map))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_keep_the_line_of_their_key() {
        let text = "{\n\"a\": [1, -2, 0.5, null],\n\n\"b\": {\n\"c\\n\": \"{{ x }}\"},\n\"d\": true}";
        let document = parse(text, &Origin::new("test")).unwrap();
        assert_eq!(document.to_json(), serde_json::from_str::<serde_json::Value>(text).unwrap());
        let lines: Vec<u32> = document.as_map().unwrap().values().map(|value| value.origin.line).collect();
        assert_eq!(lines, [2, 4, 6]);
    }
}
