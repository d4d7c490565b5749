//! Messages as lists of parts, which is how the templates of models that see take them.

use super::Render;
use crate::engine::images::MARK;
use serde_json::{Value, json};

/// What a template makes of parts.
pub struct Parts {
    /// What it writes for an image. The projector knows what belongs there.
    image: Option<String>,
    /// Whether it loses a text that is not in a list.
    are_needed: bool,
}

impl Parts {
    pub fn of(template: &Render) -> Parts {
        let render = |content: Value| {
            let messages = json!([{"role": "user", "content": content}]);
            template(&json!({"messages": messages, "add_generation_prompt": true})).ok()
        };
        let has_text = |content| render(content).is_some_and(|text| text.contains("probe_text"));
        let around = render(json!([text("probe_before"), {"type": "image"}, text("probe_after")]));
        let image = around.as_deref().and_then(|around| {
            let image = around.split_once("probe_before")?.1.split_once("probe_after")?.0.trim();
            // A template that expects a string spells the list out.
            (!image.is_empty() && !image.contains("type")).then(|| image.to_owned())
        });
        let are_needed = !has_text(json!("probe_text")) && has_text(json!([text("probe_text")]));
        Parts { image, are_needed }
    }

    /// Renders `context`, and leaves each [`MARK`] where the template would put its image.
    pub fn render(&self, template: &Render, mut context: Value) -> Result<String, String> {
        let marks = |text: &str| text.matches(MARK.as_str()).count();
        let images: usize =
            contents(&mut context).filter_map(|content| content.as_str().map(marks)).sum();
        if let Some(image) = self.image.as_ref().filter(|_| images > 0) {
            let mut context = context.clone();
            for content in contents(&mut context) {
                let whole = content.as_str().filter(|&text| self.are_needed || marks(text) > 0);
                *content = whole.map(split).unwrap_or_else(|| content.take());
            }
            // Not every role may have images, and a message may spell what stands for one.
            if let Ok(text) = template(&context)
                && text.matches(image).count() == images
            {
                return Ok(text.replace(image, &MARK));
            }
        }
        if self.are_needed {
            contents(&mut context).for_each(|content| *content = json!([text(content.take())]));
        }
        template(&context)
    }
}

fn contents(context: &mut Value) -> impl Iterator<Item = &mut Value> {
    let messages = context["messages"].as_array_mut().into_iter().flatten();
    messages.filter_map(|message| message.get_mut("content"))
}

fn text(text: impl Into<Value>) -> Value {
    json!({"type": "text", "text": text.into()})
}

fn split(content: &str) -> Value {
    let parts =
        content.split(MARK.as_str()).flat_map(|part| [json!({"type": "image"}), text(part)]);
    parts.skip(1).filter(|part| part["text"] != "" || content.is_empty()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::template::Jinja;

    const LISTS: &str = "{% for m in messages %}{{ m.role }}:{% for part in m.content %}\
        {% if part.type == 'text' %}{{ part.text }}{% elif part.type == 'image' %}<image>\n\
        {% endif %}{% endfor %}{% endfor %}";

    /// An `@` is an image.
    fn render(source: &str, contents: &[&str]) -> String {
        let jinja = Jinja::new(source, None, None).unwrap();
        let template = move |context: &Value| jinja.render(context).map_err(|e| e.to_string());
        let message = |content: &&str| json!({"role": "u", "content": content.replace('@', &MARK)});
        let context = json!({"messages": Value::from_iter(contents.iter().map(message))});
        Parts::of(&template).render(&template, context).unwrap().replace(MARK.as_str(), "@")
    }

    #[test]
    fn a_template_gets_parts_if_it_knows_them() {
        assert_eq!(render(LISTS, &["@a@@", "b"]), "u:@\na@\n@\nu:b");
        assert_eq!(render(LISTS, &["a"]), "u:a");
        assert_eq!(render("{% for m in messages %}[{{ m.content }}]{% endfor %}", &["a@"]), "[a@]");
    }

    #[test]
    fn a_text_that_spells_an_image_is_none() {
        assert_eq!(render(LISTS, &["<image>@"]), "u:<image>@");
    }
}
