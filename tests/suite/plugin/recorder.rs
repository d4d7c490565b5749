//! A recorder for the router's version of `metrics`.

use metrics_of_tgi::{Counter, Gauge, Histogram, HistogramFn};
use metrics_of_tgi::{Key, KeyName, Metadata, Recorder, SharedString, Unit};
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

static SERIES: Mutex<BTreeMap<String, Arc<AtomicU64>>> = Mutex::new(BTreeMap::new());

pub struct Cells;

/// Waits until a counter, a gauge or the number of a histogram's samples has been other than 0.
pub async fn wait_for(series: &str) {
    for _ in 0..6000 {
        if SERIES.lock().unwrap().get(series).is_some_and(|cell| cell.load(SeqCst) != 0) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("{series} stays at 0 in {SERIES:?}");
}

fn cell(key: &Key) -> Arc<AtomicU64> {
    let labels = key.labels().map(|label| format!(" {}={}", label.key(), label.value()));
    let series = key.name().to_owned() + &labels.collect::<String>();
    SERIES.lock().unwrap().entry(series).or_default().clone()
}

struct Samples(Arc<AtomicU64>);

impl HistogramFn for Samples {
    fn record(&self, _: f64) {
        self.0.fetch_add(1, SeqCst);
    }
}

impl Recorder for Cells {
    fn register_counter(&self, key: &Key, _: &Metadata) -> Counter {
        cell(key).into()
    }

    fn register_gauge(&self, key: &Key, _: &Metadata) -> Gauge {
        cell(key).into()
    }

    fn register_histogram(&self, key: &Key, _: &Metadata) -> Histogram {
        Arc::new(Samples(cell(key))).into()
    }

    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
}
