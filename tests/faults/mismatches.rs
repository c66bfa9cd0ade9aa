//! Ranks that disagree, and inputs that hold a NaN.

use rankwise::ErrorKind::{Mismatch, NotANumber};
use rankwise::ReduceOp::{Max, Sum};
use rankwise::{ProcessGroup, ReduceOp, Result};
use rankwise_tests::Ranks;

use crate::harness::*;

on_every_backend! {
    a_different_dtype_is_blamed
    a_different_count_is_blamed
    a_different_operation_is_blamed
    the_coalesced_call_that_differs_is_named
    a_different_number_of_coalesced_calls_is_blamed
    a_send_and_receive_that_differ_are_both_blamed
    a_different_uneven_count_blames_both_ends
    a_rank_whose_uneven_counts_disagree_with_all_others_is_blamed_alone
    a_different_checked_label_is_blamed
    a_transfer_with_a_different_checked_label_blames_both_ends
    strict_mode_fails_the_mismatched_call_itself
    a_nan_in_an_input_is_blamed_on_its_rank
}

type Call = fn(&ProcessGroup) -> Result<()>;

/// In a job of three, rank 1 makes the `odd` call while the others make the `usual` one.
///
/// Every rank must get a `Mismatch` that blames the ranks `blamed` and contains `texts`. If the call
/// itself does not return that error, the next call must.
fn assert_mismatch(ranks: Ranks, usual: Call, odd: Call, blamed: &[usize], texts: &[&str]) {
    ranks.run(|| {
        let group = world();
        mark_fault();
        // A rank that is still asleep when the mismatch is found does not count towards the majority.
        if rank() == 1 {
            wait_for_flag("calling", (0..group.size()).filter(|&other| other != 1));
        } else {
            set_flag("calling");
        }
        let mut result = if rank() == 1 { odd(&group) } else { usual(&group) };
        // A mismatched transfer involves two ranks, and the third learns of it only later.
        let is_bystander = blamed.len() == 2 && !blamed.contains(&rank());
        let is_checked_at_once =
            group.backend_info().compares_calls || std::env::var_os("RANKWISE_STRICT").is_some();
        if is_checked_at_once && !is_bystander {
            assert!(result.is_err());
        }
        if result.is_ok() && is_bystander {
            // A collective here would be a second fault, since the sender goes on to leave.
            rankwise_tests::wait_until(|| group.check().is_err());
            result = group.check();
        } else if result.is_ok() {
            result = group.destroy();
        }
        let error = assert_blames(result, Mismatch, blamed, texts);
        assert_eq!(error.message().matches("at tests/faults/mismatches.rs:").count(), 2, "{error}");
        assert_eq!(group.destroy(), Err(error));
    });
}

fn sum_floats(group: &ProcessGroup) -> Result<()> {
    group.all_reduce(&mut buffer(group, &[1.0_f32; 4]), Sum)
}

fn sum_integers(group: &ProcessGroup) -> Result<()> {
    group.all_reduce(&mut buffer(group, &[1_i32; 4]), Sum)
}

/// Coalesces `count` all-reduces, of which the third has `third_op`.
fn coalesce_sums(group: &ProcessGroup, count: usize, third_op: ReduceOp) -> Result<()> {
    let mut tensors: Vec<_> = (0..count).map(|_| buffer(group, &[1.0_f32; 4])).collect();
    group.coalesce(|calls| {
        for (index, tensor) in tensors.iter_mut().enumerate() {
            calls.all_reduce(tensor, if index == 2 { third_op } else { Sum });
        }
    })
}

fn the_coalesced_call_that_differs_is_named(ranks: MakeRanks) {
    let texts = [
        "ranks 0,2  coalesced call 3 of 100, all_reduce(sum) f32[4]",
        "rank  1    coalesced call 3 of 100, all_reduce(max) f32[4]",
    ];
    let usual: Call = |group| coalesce_sums(group, 100, Sum);
    assert_mismatch(ranks(3), usual, |group| coalesce_sums(group, 100, Max), &[1], &texts);
}

fn a_different_number_of_coalesced_calls_is_blamed(ranks: MakeRanks) {
    let texts = ["ranks 0,2  coalesce of 5 calls", "rank  1    coalesce of 4 calls"];
    let usual: Call = |group| coalesce_sums(group, 5, Sum);
    assert_mismatch(ranks(3), usual, |group| coalesce_sums(group, 4, Sum), &[1], &texts);
}

const DTYPE_MISMATCH_TEXTS: [&str; 3] =
    ["operation 2 of", "ranks 0,2  all_reduce(sum) f32[4]", "rank  1    all_reduce(sum) i32[4]"];

fn a_different_dtype_is_blamed(make_ranks: MakeRanks) {
    assert_mismatch(make_ranks(3), sum_floats, sum_integers, &[1], &DTYPE_MISMATCH_TEXTS);
}

fn strict_mode_fails_the_mismatched_call_itself(make_ranks: MakeRanks) {
    assert_mismatch(
        make_ranks(3).env("RANKWISE_STRICT", " On "),
        sum_floats,
        sum_integers,
        &[1],
        &DTYPE_MISMATCH_TEXTS,
    );
}

fn a_different_count_is_blamed(make_ranks: MakeRanks) {
    let odd: Call = |group| group.all_reduce(&mut buffer(group, &vec![1.0_f32; 1 << 20]), Sum);
    assert_mismatch(make_ranks(3), sum_floats, odd, &[1], &["f32[4]", "f32[1048576]"]);
}

fn a_different_operation_is_blamed(make_ranks: MakeRanks) {
    let odd: Call = |group| group.broadcast(&mut buffer(group, &[1.0_f32; 4]), 0);
    assert_mismatch(make_ranks(3), sum_floats, odd, &[1], &["broadcast(root 0) f32[4]"]);
}

fn assert_transfer_mismatch(ranks: Ranks) {
    let usual: Call =
        |group| if rank() == 0 { group.send(&buffer(group, &[7_u32]), 1) } else { Ok(()) };
    let odd: Call = |group| group.recv(&mut buffer(group, &[0_f32]), 0);
    assert_mismatch(
        ranks,
        usual,
        odd,
        &[0, 1],
        &["transfer 1 from rank 0 to rank 1", "u32[1]", "f32[1]"],
    );
}

fn a_send_and_receive_that_differ_are_both_blamed(make_ranks: MakeRanks) {
    assert_transfer_mismatch(make_ranks(3));
}

fn a_different_uneven_count_blames_both_ends(make_ranks: MakeRanks) {
    let usual: Call =
        |group| group.gather_uneven(&buffer(group, &[1]), &mut buffer(group, &[0; 3]), &[1; 3], 0);
    let odd: Call =
        |group| group.gather_uneven(&buffer(group, &[1; 2]), &mut buffer(group, &[0; 0]), &[], 0);
    assert_mismatch(
        make_ranks(3),
        usual,
        odd,
        &[0, 1],
        &["from rank 1 to rank 0", "i32[1]", "i32[2]"],
    );
}

#[test]
fn different_lists_of_counts_are_named_as_the_cause() {
    let usual: Call = |group| group.all_gather_uneven(&[1], &mut [0; 3], &[1, 1, 1]);
    let odd: Call = |group| group.all_gather_uneven(&[1; 2], &mut [0; 4], &[1, 2, 1]);
    assert_mismatch(shm(3), usual, odd, &[1], &["all must pass the same list of counts"]);
}

fn a_rank_whose_uneven_counts_disagree_with_all_others_is_blamed_alone(make_ranks: MakeRanks) {
    let usual: Call =
        |group| group.gather_uneven(&buffer(group, &[1]), &mut buffer(group, &[0; 0]), &[], 1);
    let odd: Call = |group| {
        group.gather_uneven(&buffer(group, &[1; 2]), &mut buffer(group, &[0; 6]), &[2; 3], 1)
    };
    make_ranks(3).run(|| {
        let group = world();
        let result = if rank() == 1 { odd(&group) } else { usual(&group) };
        let result = result.and_then(|()| group.destroy());
        assert_blames(result, Mismatch, &[1], &["rank 1 disagrees with ranks 0,2"]);
    });
}

fn a_different_checked_label_is_blamed(make_ranks: MakeRanks) {
    let usual: Call = |group| sum_floats(&group.with_checked_label("loss"));
    let odd: Call = |group| sum_floats(&group.with_checked_label("grad_norm"));
    assert_mismatch(make_ranks(3), usual, odd, &[1], &["f32[4] \"loss\"", "f32[4] \"grad_norm\""]);
}

fn a_transfer_with_a_different_checked_label_blames_both_ends(make_ranks: MakeRanks) {
    let usual: Call = |group| match rank() {
        0 => group.with_checked_label("keys").send(&buffer(group, &[7_u32]), 1),
        _ => Ok(()),
    };
    let odd: Call =
        |group| group.with_checked_label("values").recv(&mut buffer(group, &[0_u32]), 0);
    assert_mismatch(make_ranks(3), usual, odd, &[0, 1], &["u32[1] \"keys\"", "u32[1] \"values\""]);
}

#[test]
fn an_unchecked_label_is_shown_in_a_mismatch() {
    let usual: Call = |group| sum_floats(&group.with_label("usual"));
    let odd: Call = |group| sum_integers(&group.with_label("odd"));
    assert_mismatch(shm(3), usual, odd, &[1], &["f32[4] \"usual\"", "i32[4] \"odd\""]);
}

#[test]
fn a_different_reduction_is_blamed() {
    let odd: Call = |group| group.all_reduce(&mut [1.0_f32; 4], Max);
    assert_mismatch(shm(3), sum_floats, odd, &[1], &["(sum)", "(max)"]);
}

#[test]
fn a_different_root_is_blamed() {
    assert_mismatch(
        shm(3),
        |group| group.broadcast(&mut [0], 0),
        |group| group.broadcast(&mut [0], 2),
        &[1],
        &["(root 0)", "(root 2)"],
    );
}

#[test]
fn a_split_is_named_and_differs_from_the_gather_that_it_starts_with() {
    let usual: Call = |group| group.all_gather(&[0_u64; 3], &mut [0_u64; 9]);
    let odd: Call = |group| group.split(Some(0), 0).map(drop);
    assert_mismatch(shm(3), usual, odd, &[1], &["rank  1    split: all_gather u64[3]"]);
}

#[test]
fn a_bytes_form_is_named() {
    let usual: Call = |group| if rank() == 0 { group.send(&[7_u8], 1) } else { Ok(()) };
    let odd: Call = |group| group.recv_bytes(0).map(drop);
    assert_mismatch(shm(3), usual, odd, &[0, 1], &["recv_bytes: recv(from 0) u64[1]"]);
}

#[test]
fn the_desync_check_finds_a_dtype_that_the_backend_misses() {
    assert_mismatch(faulty(3, "unchecked"), sum_floats, sum_integers, &[1], &DTYPE_MISMATCH_TEXTS);
}

#[test]
fn the_desync_check_finds_a_transfer_that_the_backend_misses() {
    assert_transfer_mismatch(faulty(3, "unchecked"));
}

#[test]
fn strict_mode_works_on_a_backend_that_compares_nothing() {
    strict_mode_fails_the_mismatched_call_itself(|size| faulty(size, "unchecked"));
}

#[test]
fn a_rank_that_calls_slightly_late_counts_towards_the_majority() {
    faulty(3, "transfers-only").run(|| {
        let group = world();
        mark_fault();
        if rank() == 1 {
            sleep_ms(10);
        }
        let result = group.broadcast(&mut vec![0_u8; 1 + rank() / 2], 0);
        assert_blames(result.and_then(|()| group.destroy()), Mismatch, &[2], &["ranks 0-1"]);
    });
}

/// The desync check compares calls along a tree of ranks, and twelve ranks give it three levels.
#[test]
fn one_wrong_call_among_many_is_found_while_the_job_runs_on() {
    faulty(12, "unchecked").run(|| {
        let group = world();
        let mut step = 0;
        let result = repeat_until_error(|| {
            if rank() == 10 && step == 50 {
                mark_fault();
                sum(&group, 1_u32)?;
            } else {
                sum(&group, 1_i32)?;
            }
            step += 1;
            Ok(())
        });
        assert_blames(result, Mismatch, &[10], &["operation 52 of", "ranks 0-9,11"]);
    });
}

#[test]
fn a_mismatch_is_still_described_after_many_later_calls() {
    faulty(2, "unchecked").run(|| {
        let group = world();
        let first = if rank() == 0 { sum_floats(&group) } else { sum_integers(&group) };
        let result = first.and_then(|()| repeat_until_error(|| group.barrier()));
        assert_blames(result, Mismatch, &[0, 1], &["operation 2 of"]);
    });
}

fn a_nan_in_an_input_is_blamed_on_its_rank(make_ranks: MakeRanks) {
    make_ranks(3).env("RANKWISE_CHECK_NAN", "1").run(|| {
        let group = world();
        let values = [1.0, f32::INFINITY, if rank() == 2 { f32::NAN } else { 0.0 }];
        let result =
            group.all_reduce(&mut buffer(&group, &values), Sum).and_then(|()| group.synchronize());
        assert_blames(result, NotANumber, &[2], &["a NaN at index 2", "mismatches.rs:"]);
    });
}

#[test]
fn a_later_unchecked_label_does_not_end_the_check() {
    shm(2).run(|| {
        let group = world().with_checked_label(["loss", "norm"][rank()]).with_label("step 1");
        assert_blames(sum(&group, 1), Mismatch, &[0, 1], &["\"loss: step 1\"", "\"norm: step 1\""]);
    });
}
