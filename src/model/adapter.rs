//! Refuses the LoRA adapters that llama.cpp would load, and then abort on at their first request.

use super::error::{At, Error};
use super::file::{read_header, read_parts};
use crate::llama::gguf::TensorInfo;
use std::collections::HashMap;
use std::path::Path;

/// Checks the adapter at `path` against a `model`. llama.cpp itself compares rows and columns.
pub fn check(path: &Path, model: &Path) -> Result<(), Error> {
    let parts = read_parts(model)?;
    let tensors = parts.iter().flat_map(|(_, header)| header.tensors());
    let counts: HashMap<_, _> = tensors.map(|it| (it.name.clone(), matrices(&it))).collect();
    for tensor in read_header(path).at(path)?.tensors() {
        let Some((name, _)) = tensor.name.rsplit_once(".lora_") else { continue };
        if name == "token_embd.weight" && !counts.contains_key("output.weight") {
            let cause = "it changes the embedding, which llama.cpp can do only in a model with an \
                         output matrix of its own";
            return Err(cause).at(path);
        }
        let own = matrices(&tensor);
        if let Some(&experts) = counts.get(name)
            && name.ends_with("exps.weight")
            && own != experts
        {
            return Err(format!("it has {own} experts in {name}, and the model {experts}"))
                .at(path);
        }
    }
    Ok(())
}

fn matrices(tensor: &TensorInfo) -> u64 {
    tensor.shape.iter().rev().skip(2).product()
}
