//! Groups arrivals, so that requests which come together start together.

use super::job::Submission;
use super::thread::Message;
use std::time::Duration;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::time::{Instant, timeout_at};

/// Passes on a group once its prompts fill `token_budget`, or `timeout` after its first arrival.
/// Ends when either channel closes.
pub async fn run(
    mut arrivals: UnboundedReceiver<Submission>,
    worker: UnboundedSender<Message>,
    token_budget: usize,
    timeout: Duration,
) {
    loop {
        let first = tokio::select! {
            first = arrivals.recv() => first,
            () = worker.closed() => None,
        };
        let Some(first) = first else { return };
        let deadline = Instant::now() + timeout;
        let mut tokens = first.prompt_tokens();
        let mut group = vec![first];
        while tokens < token_budget
            && !timeout.is_zero()
            && let Ok(Some(next)) = timeout_at(deadline, arrivals.recv()).await
        {
            tokens += next.prompt_tokens();
            group.push(next);
        }
        if worker.send(Message::Replies(group)).is_err() {
            return;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::Request;
    use tokio::sync::mpsc::unbounded_channel;

    /// Sends prompts of the given lengths at the given times. Returns each group's time and size.
    async fn groups(arrivals: &[(u64, usize)]) -> Vec<(u128, usize)> {
        let ((submit, queue), (worker, mut groups)) = (unbounded_channel(), unbounded_channel());
        let (start, arrivals) = (Instant::now(), arrivals.to_vec());
        tokio::spawn(run(queue, worker, 100, Duration::from_millis(10)));
        tokio::spawn(async move {
            for (time, length) in arrivals {
                tokio::time::sleep_until(start + Duration::from_millis(time)).await;
                let request = Request { prompt: vec![0; length], ..Request::default() };
                assert!(submit.send(Submission::new(request).0).is_ok());
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        });
        let mut seen = Vec::new();
        while let Some(Message::Replies(group)) = groups.recv().await {
            seen.push((start.elapsed().as_millis(), group.len()));
        }
        seen
    }

    #[tokio::test(start_paused = true)]
    async fn the_timeout_counts_from_the_first_arrival() {
        assert_eq!(groups(&[(0, 1), (4, 1), (8, 1), (12, 1)]).await, [(10, 3), (22, 1)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_full_budget_does_not_wait() {
        assert_eq!(groups(&[(0, 60), (2, 60), (3, 500)]).await, [(2, 2), (3, 1)]);
    }
}
