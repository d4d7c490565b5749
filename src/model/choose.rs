//! Picks one model, and its projector, among the GGUF files of a repository, by their names.

use super::{Quantization, file};

/// Tried in this order when the default type is missing, before all other types.
const STAND_INS: [&str; 4] = ["q4_k_m", "q4_0", "q5_k_m", "q6_k"];

/// Tried in this order for a projector, when there is none of the wanted type.
const PROJECTOR_TYPES: [&str; 4] = ["f16", "bf16", "q8_0", "f32"];

/// A part of the model that has the `wanted` type or file name, or `None` to convert instead.
pub(super) fn gguf<'a>(
    files: &'a [String],
    wanted: Option<&str>,
    can_convert: bool,
) -> Result<Option<&'a str>, String> {
    let is_model = |name: &&str| name.ends_with(".gguf") && !is_projector(name);
    let mut models = Vec::from_iter(files.iter().map(String::as_str).filter(is_model));
    if let Some(named) = models.iter().find(|&&name| Some(name) == wanted) {
        return Ok(Some(named));
    }
    models.dedup_by_key(|name| file::stem(name));
    let tagged = |tag: &str| {
        let found = Vec::from_iter(models.iter().copied().filter(|name| has_tag(name, tag)));
        (!found.is_empty()).then_some(found)
    };

    let found = match (tagged(wanted.unwrap_or(&Quantization::Q8_0.to_string())), wanted) {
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

/// The image projector of the file `model`: one whose name says nothing that the model's does not.
pub(super) fn projector<'a>(
    files: &'a [String],
    model: &str,
    wanted: Option<&str>,
) -> Option<&'a str> {
    let model = model.to_lowercase();
    let types = Vec::from_iter(Quantization::all().map(|known| known.to_string()));
    let belongs = |name: &&str| {
        let name = name.rsplit('/').next().unwrap_or(name).to_lowercase().replace("mmproj", "");
        let mut words = name.split(['-', '.', ' ']).map(|word| word.trim_matches('_'));
        words.all(|word| {
            ["model", "fp16"].contains(&word)
                || model.contains(word)
                || types.iter().any(|known| known == word)
        })
    };
    let own = Vec::from_iter(
        files.iter().map(String::as_str).filter(|name| is_projector(name)).filter(belongs),
    );
    let mut tags = wanted.into_iter().chain(PROJECTOR_TYPES);
    tags.find_map(|tag| own.iter().find(|name| has_tag(name, tag))).or(own.first()).copied()
}

pub(super) fn is_projector(name: &str) -> bool {
    name.ends_with(".gguf") && name.to_lowercase().contains("mmproj")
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
    fn a_projector_is_taken_only_for_its_own_model() {
        let choose = |files: &str, wanted| {
            let files = Vec::from_iter(files.split(' ').map(String::from));
            projector(&files, "Eye-2.5B-Q8_0.gguf", wanted).map(String::from)
        };
        for name in [
            "mmproj-F16.gguf",
            "mmproj-model-f16.gguf",
            "eye-2.5b.mmproj-Q8_0.gguf",
            "vision/mmproj.gguf",
        ] {
            assert_eq!(choose(name, None).as_deref(), Some(name));
        }
        assert_eq!(choose("Eye-2.5B-Q8_0.gguf mmproj-Eye-7B-f16.gguf", None), None);
        let both = "mmproj-BF16.gguf mmproj-F16.gguf mmproj-Q8_0.gguf";
        assert_eq!(choose(both, Some("q4_0")).unwrap(), "mmproj-F16.gguf");
        assert_eq!(choose(both, Some("q8_0")).unwrap(), "mmproj-Q8_0.gguf");
    }

    #[test]
    fn two_models_need_a_file_name() {
        let files = "a-q8_0.gguf b-a-q8_0.gguf";
        assert!(choose(files, None, false).starts_with("several files fit"));
        assert_eq!(choose(files, Some("a-q8_0.gguf"), false), "a-q8_0.gguf");
    }
}
