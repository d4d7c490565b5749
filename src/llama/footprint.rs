//! What a model and its steps take of this host's memory.

use super::{Model, sys};

unsafe extern "C" {
    /// Null past the last.
    fn tokenloom_tensor_at(model: *const sys::llama_model, index: usize)
    -> *const sys::ggml_tensor;
}

impl Model {
    /// What each weight takes once it is loaded, and perhaps packed. Those on a GPU are left out.
    pub fn tensor_bytes(&self) -> impl Iterator<Item = u64> {
        // SAFETY: a tensor lives in the model, as do its buffer and that buffer's type and device.
        let bytes = |tensor: &sys::ggml_tensor| unsafe {
            let kind = sys::ggml_backend_buffer_get_type(tensor.buffer.as_mut()?);
            let device = sys::ggml_backend_buft_get_device(kind);
            let is_on_gpu = self.settings.uses_gpu()
                && !sys::ggml_backend_buft_is_host(kind)
                && !device.is_null()
                && sys::ggml_backend_dev_type(device) == sys::GGML_BACKEND_DEVICE_TYPE_GPU;
            (!is_on_gpu).then(|| sys::ggml_backend_buft_get_alloc_size(kind, tensor) as u64)
        };
        // SAFETY: the shim checks the index.
        let tensor = |index| unsafe { tokenloom_tensor_at(self.raw(), index).as_ref() };
        (0..).map_while(tensor).filter_map(bytes)
    }

    /// The size of a token's state between two layers.
    pub fn width(&self) -> usize {
        self.count(sys::llama_model_n_embd)
    }

    /// What a step takes for each of its rows and each cell: masks and lists of cells and, without
    /// flash attention, a score and two terms of its bias for each head.
    pub fn pair_bytes(&self) -> u64 {
        let has_scores = self.settings.disable_flash_attention || self.has_encoder();
        let heads = if has_scores { self.count(sys::llama_model_n_head) } else { 0 };
        8 + 3 * 4 * heads as u64
    }
}
