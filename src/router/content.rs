//! What a message holds, in any dialect: text and images.

use super::conversation::Items;
use crate::engine::{Image, Message};
use serde::Deserialize;

pub type Content = Option<Items<Part>>;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
pub enum Part {
    #[serde(alias = "input_text", alias = "output_text", alias = "reasoning_text")]
    #[serde(alias = "refusal")]
    Text {
        #[serde(alias = "refusal")]
        text: String,
    },
    /// Chat's.
    ImageUrl { image_url: ImageUrl },
    /// That of Responses.
    InputImage { image_url: String, detail: Option<Detail> },
    /// Anthropic's.
    Image { source: Source },
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "`image_url` must have a `url`, and any `detail` that OpenAI has")]
pub enum ImageUrl {
    Bare(String),
    Detailed { url: String, detail: Option<Detail> },
}

#[derive(Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum Detail {
    Low,
    #[serde(alias = "auto", alias = "original")]
    High,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case", expecting = "an object with a `type`")]
pub enum Source {
    Base64 { data: String },
    Url { url: String },
}

impl Part {
    pub fn text(self) -> Option<String> {
        if let Part::Text { text } = self { Some(text) } else { None }
    }
}

impl From<String> for Part {
    fn from(text: String) -> Part {
        Part::Text { text }
    }
}

impl From<Source> for Image {
    fn from(source: Source) -> Image {
        match source {
            Source::Base64 { data } => Image::from_base64(&data),
            Source::Url { url } => Image::from_url(&url),
        }
    }
}

/// A message with only its content. `add_text` says how texts are joined.
pub fn read(content: Content, add_text: fn(&mut Message, &str)) -> Message {
    let mut message = Message::default();
    for part in content.into_iter().flat_map(|parts| parts.0) {
        match part {
            Part::Text { text } => add_text(&mut message, &text),
            Part::Image { source } => message.add_image(source.into()),
            Part::ImageUrl { image_url: ImageUrl::Bare(url) } => {
                message.add_image(Image::from_url(&url));
            }
            Part::ImageUrl { image_url: ImageUrl::Detailed { url, detail } }
            | Part::InputImage { image_url: url, detail } => {
                let image = Image::from_url(&url);
                message.add_image(if detail == Some(Detail::Low) { image.coarse() } else { image });
            }
        }
    }
    message
}

/// OpenAI's way, with nothing between two texts.
pub fn joined(content: Content) -> Message {
    read(content, |message, text| message.content += text)
}
