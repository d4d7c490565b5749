//! Passes our metrics on to the router's. Each version of `metrics` has a recorder of its own.

use metrics::{Counter, CounterFn, Gauge, GaugeFn, Histogram, HistogramFn};
use metrics::{Key, KeyName, Metadata, Recorder, SharedString, Unit};
use std::sync::Arc;

/// Applies a change to the series with this name and these labels.
pub type Publish = fn(String, &[(String, String)], Change);

pub enum Change {
    CounterUp(u64),
    CounterTo(u64),
    GaugeUp(f64),
    GaugeTo(f64),
    Sample(f64),
}

pub(super) fn install(publish: Publish) {
    // A recorder that is already there goes on getting the metrics of every engine.
    let _ = metrics::set_global_recorder(Bridge(publish));
}

struct Bridge(Publish);

impl Bridge {
    fn series(&self, key: &Key) -> Arc<Series> {
        let labels = key.labels().map(|label| (label.key().into(), label.value().into()));
        Arc::new(Series { name: key.name().into(), labels: labels.collect(), publish: self.0 })
    }
}

impl Recorder for Bridge {
    // The router describes TGI's series itself.
    fn describe_counter(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_gauge(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}
    fn describe_histogram(&self, _: KeyName, _: Option<Unit>, _: SharedString) {}

    fn register_counter(&self, key: &Key, _: &Metadata) -> Counter {
        self.series(key).into()
    }

    fn register_gauge(&self, key: &Key, _: &Metadata) -> Gauge {
        self.series(key).into()
    }

    fn register_histogram(&self, key: &Key, _: &Metadata) -> Histogram {
        self.series(key).into()
    }
}

struct Series {
    name: String,
    labels: Vec<(String, String)>,
    publish: Publish,
}

impl Series {
    fn apply(&self, change: Change) {
        (self.publish)(self.name.clone(), &self.labels, change);
    }
}

impl CounterFn for Series {
    fn increment(&self, value: u64) {
        self.apply(Change::CounterUp(value));
    }

    fn absolute(&self, value: u64) {
        self.apply(Change::CounterTo(value));
    }
}

impl GaugeFn for Series {
    fn increment(&self, value: f64) {
        self.apply(Change::GaugeUp(value));
    }

    fn decrement(&self, value: f64) {
        self.apply(Change::GaugeUp(-value));
    }

    fn set(&self, value: f64) {
        self.apply(Change::GaugeTo(value));
    }
}

impl HistogramFn for Series {
    fn record(&self, value: f64) {
        self.apply(Change::Sample(value));
    }
}
