use super::*;
use half::{bf16, f16};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

const COLUMNS: usize = 768;
/// The last panel is not full.
const ROWS: usize = PANEL_ROWS + 19;

#[cfg(any(target_arch = "x86_64", feature = "kernels-alone"))]
fn portable() -> Isa {
    Isa::available().find(|isa| !isa.is_vectorized()).unwrap()
}

/// The weights as ggml itself reads them.
#[cfg(not(feature = "kernels-alone"))]
#[allow(unsafe_code)]
fn dequantize(format: Format, bytes: &[u8]) -> Vec<f32> {
    use llama_cpp_sys_2 as ggml;
    let kind = match format {
        Format::Q4_0 => ggml::GGML_TYPE_Q4_0,
        Format::Q4_1 => ggml::GGML_TYPE_Q4_1,
        Format::Q5_0 => ggml::GGML_TYPE_Q5_0,
        Format::Q5_1 => ggml::GGML_TYPE_Q5_1,
        Format::Q8_0 => ggml::GGML_TYPE_Q8_0,
        Format::IQ4_NL => ggml::GGML_TYPE_IQ4_NL,
        Format::MXFP4 => ggml::GGML_TYPE_MXFP4,
        Format::Q2_K => ggml::GGML_TYPE_Q2_K,
        Format::Q3_K => ggml::GGML_TYPE_Q3_K,
        Format::Q4_K | Format::Q4_K_Crossed => ggml::GGML_TYPE_Q4_K,
        Format::Q5_K => ggml::GGML_TYPE_Q5_K,
        Format::Q6_K => ggml::GGML_TYPE_Q6_K,
        Format::IQ4_XS => ggml::GGML_TYPE_IQ4_XS,
        Format::F16 => ggml::GGML_TYPE_F16,
        Format::BF16 | Format::BF16_Paired => ggml::GGML_TYPE_BF16,
        Format::F32 => return bytemuck::pod_collect_to_vec(bytes),
    };
    let mut values = vec![0.0; ROWS * COLUMNS];
    // SAFETY: `bytes` has been checked to hold as many values as are asked for.
    unsafe {
        assert_eq!(ggml::ggml_row_size(kind, values.len() as i64), bytes.len());
        let to_float = (*ggml::ggml_get_type_traits(kind)).to_float.expect("not F32");
        to_float(bytes.as_ptr().cast(), values.as_mut_ptr(), values.len() as i64);
    }
    values
}

/// Without ggml: as the portable set reads them, which is held to ggml where that is at hand.
#[cfg(feature = "kernels-alone")]
fn dequantize(format: Format, bytes: &[u8]) -> Vec<f32> {
    read_rows(portable(), format, bytes)
}

/// A matrix of the given bytes, but for its floats, which are random and finite.
fn matrix(format: Format, random: &mut ChaCha8Rng, fill: Option<u8>) -> Vec<u8> {
    let size = ROWS * format.row_bytes(COLUMNS);
    let mut bytes: Vec<u8> = (0..size).map(|_| fill.unwrap_or_else(|| random.random())).collect();
    let layout = format.layout();
    for unit in bytes.chunks_mut(layout.bytes) {
        let mut float = || random.random_range(-0.1..0.1_f32);
        match format {
            Format::F16 => {
                unit.as_chunks_mut().0.fill_with(|| f16::from_f32(float()).to_le_bytes())
            }
            Format::BF16 | Format::BF16_Paired => {
                unit.as_chunks_mut().0.fill_with(|| bf16::from_f32(float()).to_le_bytes())
            }
            Format::F32 => unit.as_chunks_mut().0.fill_with(|| float().to_le_bytes()),
            Format::MXFP4 => {
                layout.halves[0].iter().for_each(|&i| unit[i] = random.random_range(120..130))
            }
            // Its second 16-bit field is no float.
            Format::IQ4_XS => unit[..2].copy_from_slice(&f16::from_f32(float()).to_le_bytes()),
            _ => {
                for &[low, high] in layout.halves {
                    [unit[low], unit[high]] = f16::from_f32(float()).to_le_bytes();
                }
            }
        }
    }
    bytes
}

fn pack(isa: Isa, format: Format, bytes: &[u8]) -> Vec<Line> {
    let lines = ROWS.div_ceil(PANEL_ROWS) * format.panel_lines(COLUMNS);
    let mut panels = vec![Line([-1; LANES]); lines];
    format.pack(isa, COLUMNS, bytes, &mut panels);
    panels
}

fn read_rows(isa: Isa, format: Format, bytes: &[u8]) -> Vec<f32> {
    let (panels, mut rows) = (pack(isa, format, bytes), vec![f32::NAN; ROWS * COLUMNS]);
    for (row, out) in rows.chunks_mut(COLUMNS).enumerate() {
        let panel = panels.chunks(format.panel_lines(COLUMNS)).nth(row / PANEL_ROWS);
        read_row(isa, format, panel.unwrap(), row % PANEL_ROWS, out);
    }
    rows
}

/// The input of a product, as `[block][token]`.
fn encode_all(isa: Isa, format: Format, tokens: &[Vec<f32>]) -> Vec<i32> {
    let (columns, words) = format.encoding().block();
    let mut input = vec![0; tokens.len() * COLUMNS / columns * words];
    for (t, row) in tokens.iter().enumerate() {
        encode(isa, format.encoding(), row, |i, block| {
            input[(i * tokens.len() + t) * words..][..words].copy_from_slice(block)
        });
    }
    input
}

/// Each token's results.
fn multiply(isa: Isa, format: Format, bytes: &[u8], tokens: &[Vec<f32>]) -> Vec<Vec<f32>> {
    let (panels, lines) = (pack(isa, format, bytes), format.panel_lines(COLUMNS));
    let input = encode_all(isa, format, tokens);
    let mut results = vec![vec![f32::NAN; ROWS]; tokens.len()];
    let mut tile = Tile::default();
    for (index, panel) in panels.chunks(lines).enumerate() {
        tile.multiply(isa, format, panel, &input, tokens.len());
        let parts = results.iter_mut().flat_map(|row| row.chunks_mut(PANEL_ROWS).nth(index));
        tile.store(isa, parts);
    }
    results
}

/// Tokens that int8 and bfloat16 hold exactly, so that only the last bits may differ from exact arithmetic.
/// The first three are the extremes: all greatest, all least, and all zero.
fn exact_tokens(format: Format, random: &mut ChaCha8Rng, count: usize) -> Vec<Vec<f32>> {
    let crossed = |i: usize| format.encoding().span == Span::Super && i % BLOCK < LANES;
    let limit = |i| if crossed(i) { cross::LIMIT } else { 127 };
    let token = |t| {
        let value = |i: usize| match (t, i % BLOCK) {
            (0, _) | (3.., 0) => limit(i) as f32,
            (1, _) => -limit(i) as f32,
            (2, _) => 0.0,
            _ => random.random_range(-limit(i)..=limit(i)) as f32,
        };
        (0..COLUMNS).map(value).enumerate().map(|(i, x)| x / (1 << (i / 256)) as f32).collect()
    };
    (0..count).map(token).collect()
}

#[test]
fn every_format_matches_ggml_s_reading_of_it() {
    let random = &mut ChaCha8Rng::seed_from_u64(1);
    for &format in Format::ALL {
        for fill in [None, Some(0x00), Some(0x77), Some(0x7F), Some(0x80), Some(0xFF)] {
            let (bytes, tokens) = (matrix(format, random, fill), exact_tokens(format, random, 7));
            let weights = dequantize(format, &bytes);
            for isa in Isa::available() {
                for (token, results) in tokens.iter().zip(multiply(isa, format, &bytes, &tokens)) {
                    for (row, result) in weights.chunks(COLUMNS).zip(results) {
                        let terms =
                            row.iter().zip(token).map(|(&w, &x)| f64::from(w) * f64::from(x));
                        let error = f64::from(result) - terms.clone().sum::<f64>();
                        let size: f64 = terms.map(f64::abs).sum();
                        // Q6_K drops the last bit of each dot product.
                        let share = if format == Format::Q6_K { 1e-4 } else { 2e-5 };
                        assert!(
                            error.abs() <= share * size,
                            "{isa:?} {format:?} {fill:?}: {error}"
                        );
                    }
                }
            }
        }
    }
}

#[test]
fn an_input_rounds_to_the_nearest_bfloat16() {
    let random = &mut ChaCha8Rng::seed_from_u64(4);
    let mut row: Vec<f32> = (0..COLUMNS).map(|_| random.random_range(-3.0..3.0)).collect();
    let ties = [0x3F80_8000, 0x3F81_8000, 0xBF81_8000].map(f32::from_bits);
    row.splice(..8, ties.into_iter().chain([-0.0, 1e-40, f32::MAX, f32::NEG_INFINITY, f32::NAN]));
    let expected: Vec<u16> = row.iter().map(|&x| bf16::from_f32(x).to_bits()).collect();
    for isa in Isa::available() {
        let mut rounded: Vec<u16> = Vec::new();
        encode(isa, Format::BF16_Paired.encoding(), &row, |_, block| {
            rounded.extend_from_slice(cast_slice(block))
        });
        assert_eq!(rounded, expected, "{isa:?}");
    }
}

#[test]
fn packing_loses_nothing() {
    let random = &mut ChaCha8Rng::seed_from_u64(3);
    for &format in Format::ALL {
        let mut bytes = matrix(format, random, None);
        if format == Format::MXFP4 {
            // Every exponent, of which the least give subnormal scales.
            bytes.iter_mut().step_by(17).zip(0..=u8::MAX).for_each(|(byte, value)| *byte = value);
        }
        for isa in Isa::available() {
            let rows = read_rows(isa, format, &bytes);
            assert!(rows == dequantize(format, &bytes), "{isa:?} {format:?}");
        }
    }
}

#[test]
fn a_token_s_bits_depend_on_neither_its_batch_nor_the_instruction_set() {
    let random = &mut ChaCha8Rng::seed_from_u64(2);
    let token = |_| (0..COLUMNS).map(|_| random.random_range(-3.0..3.0)).collect();
    let tokens: Vec<Vec<f32>> = (0..MAX_TOKENS).map(token).collect();
    for &format in Format::ALL {
        let bytes = matrix(format, random, None);
        let together = multiply(Isa::best(), format, &bytes, &tokens);
        for isa in Isa::available() {
            for count in (1..=13).chain([16, 47]) {
                let part = count..2 * count;
                let results = multiply(isa, format, &bytes, &tokens[part.clone()]);
                assert_eq!(results, together[part], "{isa:?} {format:?}, {count} tokens");
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn a_model_of_amx_gives_the_same_bits() {
    use crate::kernels::simd::amx::model::Model;
    let isa @ Isa::Portable(s) = portable() else { unreachable!() };
    let random = &mut ChaCha8Rng::seed_from_u64(4);
    let mut tiled = 0;
    for &format in Format::ALL {
        for (count, fill) in
            [(16, Some(0x00)), (17, Some(0x80)), (31, Some(0xFF)), (MAX_TOKENS, None)]
        {
            let (bytes, tokens) =
                (matrix(format, random, fill), exact_tokens(format, random, count));
            let (panels, input) = (pack(isa, format, &bytes), encode_all(isa, format, &tokens));
            let panel = &panels[..format.panel_lines(COLUMNS)];
            let [mut expected, mut tile] = [Tile::default(), Tile::default()];
            expected.multiply(isa, format, panel, &input, count);

            let (totals, partials) = (&mut tile.totals[..count], &mut tile.partials[..count]);
            with_format!(format, F => if amx::takes::<F>(count) {
                let tiles = &mut Model::new(&amx::CONFIG);
                amx::multiply::<_, F>(s, tiles, panel, cast_slice(&input), totals, partials);
                let bits = |tile: &Tile| [tile.totals, tile.partials].map(|all| all.map(|sums| sums.0));
                assert!(bits(&tile) == bits(&expected), "{format:?}, {count} tokens");
                tiled += 1;
            }, _ = F::LAYOUT);
        }
    }
    assert!(tiled > 0);
}
