//! GGUF's weight formats.

use super::layout::Layout;
use super::{Encoding, PANEL_ROWS, Span, widen};
use crate::kernels::simd::vectorize;
use crate::kernels::{Isa, Line};

/// Lists each format once. Its namesake in [`unpack`](super::unpack) or [`widen`] reads it.
macro_rules! formats {
    (quantized: [$($quantized:ident),*], floats: [$($floats:ident),*] $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[allow(non_camel_case_types)] // GGUF's names
        pub enum Format {
            $($quantized,)*
            $($floats,)*
        }

        impl Format {
            pub const ALL: &[Format] = &[$(Format::$quantized,)* $(Format::$floats,)*];
        }

        /// Evaluates one of two expressions, with `$F` as the type that reads `$format`.
        macro_rules! with_format {
            ($format:expr, $F:ident => $body:expr) => {
                with_format!($format, $F => $body, $body)
            };
            ($format:expr, $F:ident => $if_quantized:expr, $if_floats:expr) => {{
                #[allow(unused_imports)]
                use $crate::kernels::product::{unpack::Unpack as _, widen::Widen as _};
                match $format {
                    $(Format::$quantized => {
                        type $F = $crate::kernels::product::unpack::$quantized;
                        $if_quantized
                    })*
                    $(Format::$floats => {
                        type $F = $crate::kernels::product::widen::$floats;
                        $if_floats
                    })*
                }
            }};
        }
        pub(super) use with_format;
    };
}

formats! {
    quantized: [
        Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, IQ4_NL, MXFP4,
        Q2_K, Q3_K, Q4_K, Q4_K_Crossed, Q5_K, Q6_K, IQ4_XS
    ],
    floats: [F16, BF16, BF16_Paired, F32],
}

impl Format {
    /// The fastest way to multiply these weights with an instruction set.
    pub fn fastest(self, isa: Isa) -> Format {
        match self {
            Format::Q4_K if isa.has_spare_adders() => Format::Q4_K_Crossed,
            Format::BF16 if isa.multiplies_bf16() => Format::BF16_Paired,
            _ => self,
        }
    }

    pub(super) fn layout(self) -> Layout {
        with_format!(self, F => F::LAYOUT)
    }

    /// How this format's input is encoded.
    pub fn encoding(self) -> Encoding {
        Encoding { span: self.layout().span }
    }

    /// Whether rows of so many columns can be packed. Zeros fill up a row of floats.
    pub fn fits(self, columns: usize) -> bool {
        let Layout { span, columns: unit, .. } = self.layout();
        matches!(span, Span::Floats | Span::Bfloats) || columns.is_multiple_of(unit)
    }

    /// The size of a row in a GGUF file.
    pub fn row_bytes(self, columns: usize) -> usize {
        columns * self.layout().bytes / self.layout().columns
    }

    pub fn panel_lines(self, columns: usize) -> usize {
        columns.div_ceil(self.layout().columns) * self.layout().lines()
    }

    /// Packs a matrix from GGUF's layout. Rows of zeros fill up the last panel.
    pub fn pack(self, isa: Isa, columns: usize, source: &[u8], panels: &mut [Line]) {
        let row_bytes = self.row_bytes(columns);
        let sources = source.chunks(PANEL_ROWS * row_bytes);
        for (rows, panel) in sources.zip(panels.chunks_exact_mut(self.panel_lines(columns))) {
            if rows.len() < PANEL_ROWS * row_bytes {
                panel.fill(Line::default());
            }
            with_format!(
                self,
                F => {
                    F::LAYOUT.pack(&const { F::LAYOUT.word_starts() }, rows, row_bytes, panel);
                    vectorize!(isa, |s| super::unpack::respread::<_, F>(s, panel))
                },
                vectorize!(isa, |s| widen::pack::<_, F>(s, rows, row_bytes, panel))
            );
        }
    }
}
