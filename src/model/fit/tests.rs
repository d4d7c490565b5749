use super::*;
use proptest::prelude::*;

const GIB: u64 = 1 << 30;
const NEEDS: Needs = Needs {
    weight_bytes: GIB,
    projector_bytes: 0,
    body_bytes: 0,
    vocabulary: 1 << 16,
    cell_bytes: 1 << 17,
    state_bytes: 0,
    row_bytes: 1 << 18,
    pair_bytes: 8,
    saves_states: false,
    trained_context: 8192,
    positions: usize::MAX,
    role: Role::Decoder,
};

fn machine(bytes: u64) -> Host {
    Host { cores: 4, quota: None, memory: Memory { bytes, source: None, taken: 0 } }
}

fn container(bytes: u64, taken: u64) -> Host {
    Host { memory: Memory { bytes, source: Some("memory.max".into()), taken }, ..machine(0) }
}

fn fit(memory_bytes: u64, [pool, total, input]: [usize; 3]) -> Result<[usize; 3], FitError> {
    let [pool_tokens, max_total_tokens, max_input_tokens] =
        [pool, total, input].map(NonZeroUsize::new);
    let wishes = Wishes { pool_tokens, max_total_tokens, max_input_tokens, ..Wishes::default() };
    let fit = wishes.fit(NEEDS, machine(memory_bytes))?;
    Ok([fit.pool_tokens, fit.max_total_tokens, fit.max_input_tokens])
}

#[test]
fn the_default_pool_is_a_modest_share_of_a_machine() {
    assert_eq!(fit(16 * GIB, [0; 3]), Ok([16_384, 8192, 8191]));
    assert_eq!(fit(2 * GIB, [0; 3]), Ok([2048, 2048, 2047]));
    assert_eq!(fit(512 * GIB, [0; 3]), Ok([DEFAULT_MAX_CELLS, 8192, 8191]));
}

#[test]
fn in_a_container_the_pool_takes_half_of_what_is_left_and_steps_shrink() {
    let sizes = |bytes, taken| {
        let fit = Wishes::default().fit(NEEDS, container(bytes, taken)).unwrap();
        [fit.pool_tokens, fit.step_rows, fit.max_text_tokens]
    };
    assert_eq!(sizes(4 * GIB, 0), [11_776, 512, 6912]);
    assert_eq!(sizes(4 * GIB, 2 * GIB), [3584, 256, 512]);
    assert_eq!(sizes(GIB + GIB / 4, 0), [512, 64, 0]);
}

#[test]
fn the_default_pool_grows_to_hold_the_longest_request() {
    assert_eq!(fit(2 * GIB, [0, 5000, 0]), Ok([5120, 5000, 4999]));
    assert_eq!(fit(2 * GIB, [0, 0, 3000]), Ok([3072, 3001, 3000]));
}

#[test]
fn each_role_has_its_own_lengths() {
    let lengths = |role, trained_context, memory_bytes| {
        let needs = Needs { role, trained_context, ..NEEDS };
        let fit = Wishes::default().fit(needs, machine(memory_bytes)).unwrap();
        [fit.pool_tokens, fit.max_total_tokens, fit.max_input_tokens, fit.max_text_tokens]
    };
    assert_eq!(lengths(Role::Encoder, 512, 16 * GIB), [512; 4]);
    assert_eq!(lengths(Role::Encoder, 8192, 2 * GIB), [2048; 4]);
    assert_eq!(lengths(Role::EncoderDecoder, 512, 16 * GIB), [8192, 1024, 512, 512]);
    assert_eq!(lengths(Role::Decoder, 8192, 16 * GIB), [16_384, 8192, 8191, 8191]);
}

#[test]
fn running_states_take_memory_before_the_pool_does() {
    let fit = |memory_bytes| {
        let needs = Needs { state_bytes: GIB / 4, ..NEEDS };
        let fit = Wishes::default().fit(needs, machine(memory_bytes))?;
        Ok((fit.state_slots, fit.pool_tokens, fit.pool_bytes))
    };
    assert_eq!(fit(16 * GIB), Ok((24, 16_384, 8 * GIB)));
    assert_eq!(fit(4 * GIB), Ok((5, 4096, 7 * GIB / 4)));
    assert_eq!(fit(2 * GIB), Ok((3, 512, GIB / 16 * 13)));
    assert!(matches!(fit(GIB + GIB / 2), Err(FitError::OutOfMemory { .. })));
}

#[test]
fn wishes_that_cannot_hold_are_refused() {
    assert_eq!(fit(16 * GIB, [1024, 2048, 0]), Err(FitError::TotalOverPool(2048, 1024)));
    assert_eq!(fit(16 * GIB, [0, 100, 100]), Err(FitError::InputOverTotal(100, 100)));
    assert!(matches!(fit(GIB, [usize::MAX, 0, 0]), Err(FitError::OutOfMemory { .. })));
}

#[test]
fn a_refusal_gives_the_numbers() {
    let needs = Needs { projector_bytes: GIB / 8, ..NEEDS };
    assert_eq!(
        Wishes::default().fit(needs, container(2 * GIB, GIB)).unwrap_err().to_string(),
        "the model needs 1489 MiB (1024 for weights, 256 for the projector and its buffers, 128 for \
         the process, 32 for a KV pool of 256 tokens, 49 for steps of 64 tokens), which does not \
         fit in the limit of 2048 MiB (memory.max), of which other processes or a tmpfs hold 1024"
    );
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: proptest::test_runner::RngSeed::Fixed(0),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// Sizes that are chosen unasked give way, so more memory never turns a start into a refusal.
    #[test]
    fn what_starts_in_some_memory_starts_in_more(
        mebibytes in 1100..5000u64,
        role in prop::sample::select(&[Role::Decoder, Role::Encoder, Role::EncoderDecoder][..]),
        pair_bytes in prop::sample::select(&[8u64, 400][..]),
        state_bytes in prop::sample::select(&[0, GIB / 16][..]),
        saves_states: bool,
    ) {
        let state_bytes = if role == Role::Decoder { state_bytes } else { 0 };
        let needs = Needs { role, pair_bytes, state_bytes, saves_states, ..NEEDS };
        let starts = |more: u64| Wishes::default().fit(needs, container((mebibytes + more) << 20, 0));
        let starts = [0, 100, 1000, 10_000].map(|more| starts(more).is_ok());
        prop_assert!(starts.is_sorted() && starts[3], "{starts:?}");
    }
}
