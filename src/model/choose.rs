//! Picks one model among the GGUF files of a repository, by their names.

use super::{Quantization, file};

/// Tried in this order when the default type is missing, before all other types.
const STAND_INS: [&str; 4] = ["q4_k_m", "q4_0", "q5_k_m", "q6_k"];

/// A part of the model that has the `wanted` type or file name, or `None` to convert instead.
pub(super) fn gguf<'a>(
    files: &'a [String],
    wanted: Option<&str>,
    can_convert: bool,
) -> Result<Option<&'a str>, String> {
    let is_model = |name: &&str| name.ends_with(".gguf") && !name.to_lowercase().contains("mmproj");
    let mut models = Vec::from_iter(files.iter().map(String::as_str).filter(is_model));
    if let Some(named) = models.iter().find(|&&name| Some(name) == wanted) {
        return Ok(Some(named));
    }
    models.dedup_by_key(|name| file::stem(name));
    let tagged = |tag: &str| {
        let found = Vec::from_iter(models.iter().copied().filter(|name| has_tag(name, tag)));
        (!found.is_empty()).then_some(found)
    };

    let found = match (tagged(wanted.unwrap_or(&Quantization::default().to_string())), wanted) {
        (Some(found), _) => found,
        _ if can_convert || models.is_empty() => return Ok(None),
        (None, Some(wanted)) => {
            return Err(format!("it has no {wanted} file, only {}", models.join(", ")));
        }
        (None, None) => {
            let known = Quantization::all().map(|known| known.to_string());
            let mut tags = STAND_INS.map(String::from).into_iter().chain(known);
            tags.find_map(|tag| tagged(&tag)).unwrap_or_else(|| models.clone())
        }
    };
    match found[..] {
        [only] => Ok(Some(only)),
        _ => Err(format!("several files fit; add one as `:FILE`: {}", found.join(", "))),
    }
}

/// Whether the tag stands on its own in the name: `f16` is not in `bf16`, nor `q2_k` in `q2_k_s`.
fn has_tag(name: &str, tag: &str) -> bool {
    let name = name.to_lowercase();
    name.match_indices(&tag.to_lowercase()).any(|(start, tag)| {
        !name[..start].ends_with(char::is_alphanumeric)
            && name[start + tag.len()..].starts_with(['-', '.', '/'])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn choose(files: &str, wanted: Option<&str>, can_convert: bool) -> String {
        let files = Vec::from_iter(files.split(' ').map(String::from));
        gguf(&files, wanted, can_convert)
            .map_or_else(|e| e, |name| name.unwrap_or("convert").into())
    }

    #[test]
    fn a_tag_matches_only_as_a_whole() {
        let files = "m-BF16.gguf m-F16.gguf m-Q2_K.gguf m-Q2_K_S.gguf mmproj-F16.gguf";
        assert_eq!(choose(files, Some("f16"), false), "m-F16.gguf");
        assert_eq!(choose(files, Some("Q2_k"), false), "m-Q2_K.gguf");
        assert!(choose(files, Some("q2"), false).starts_with("it has no q2 file, only m-BF16"));
    }

    #[test]
    fn the_default_is_q8_0_or_a_stand_in() {
        assert_eq!(choose("m.f16.gguf m.q4_k_m.gguf m.q8_0.gguf", None, false), "m.q8_0.gguf");
        assert_eq!(choose("m.f16.gguf m.q4_k_m.gguf", None, false), "m.q4_k_m.gguf");
        assert_eq!(choose("m.f16.gguf m.q4_k_m.gguf", None, true), "convert");
        assert_eq!(choose("m.gguf mmproj-q8_0.gguf", None, false), "m.gguf");
    }

    #[test]
    fn two_models_need_a_file_name() {
        let files = "a-q8_0.gguf b-a-q8_0.gguf";
        assert!(choose(files, None, false).starts_with("several files fit"));
        assert_eq!(choose(files, Some("a-q8_0.gguf"), false), "a-q8_0.gguf");
    }
}
