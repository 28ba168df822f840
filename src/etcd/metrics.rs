//! A member's metrics, and what they show between two readings.

use std::collections::BTreeMap;

/// Each sample by its name with its labels.
#[derive(Clone, Debug, Default)]
pub struct Metrics(BTreeMap<String, f64>);

/// Of a histogram, in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Latency {
    pub mean: f64,
    /// The upper end of the bucket that holds it.
    pub p99: f64,
}

impl Metrics {
    pub fn parse(page: &str) -> Self {
        let sample = |line: &str| {
            let (name, value) = line.rsplit_once(' ').filter(|_| line.starts_with("etcd_"))?;
            Some((name.to_owned(), value.parse().ok().filter(|value: &f64| value.is_finite())?))
        };
        Self(page.lines().filter_map(sample).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What was added since `earlier`. A member that restarted in between counts from zero.
    pub fn since(&self, earlier: &Self) -> Self {
        let gain = |(name, now): (&String, &f64)| {
            (name.clone(), now - earlier.0.get(name).filter(|before| *before <= now).unwrap_or(&0.0))
        };
        Self(self.0.iter().map(gain).collect())
    }

    fn labelled<'a>(&'a self, name: &'a str) -> impl Iterator<Item = (&'a str, f64)> {
        let samples = self.0.iter().filter_map(move |(whole, value)| Some((whole.strip_prefix(name)?, *value)));
        samples.filter(|(labels, _)| labels.is_empty() || labels.starts_with('{'))
    }

    /// Over all its labels.
    pub fn total(&self, name: &str) -> f64 {
        self.labelled(name).fold(0.0, |sum, (_, value)| sum + value)
    }

    /// `None` if it has seen nothing. The histogram must have no labels of its own.
    pub fn latency(&self, histogram: &str) -> Option<Latency> {
        let count = Some(self.total(&format!("{histogram}_count"))).filter(|count| *count > 0.0)?;
        let (mean, buckets) = (self.total(&format!("{histogram}_sum")) / count, format!("{histogram}_bucket"));
        let enough = self.labelled(&buckets).filter(|(_, below)| *below >= 0.99 * count);
        let bounds = enough.filter_map(|(labels, _)| labels.split('"').nth(1)?.parse::<f64>().ok());
        Some(Latency { mean, p99: bounds.filter(|bound| bound.is_finite()).reduce(f64::min).unwrap_or(mean) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_latency_is_that_of_the_time_between_two_readings() {
        let page = |fast: u32, slow: u32| {
            let (all, sum) = (fast + slow, f64::from(slow) * 0.25);
            format!(
                "# TYPE etcd_a histogram\netcd_a_bucket{{le=\"0.001\"}} {fast}\netcd_a_bucket{{le=\"0.5\"}} {all}\n\
                etcd_a_bucket{{le=\"+Inf\"}} {all}\netcd_a_sum {sum}\netcd_a_count {all}\netcd_a_counter 7\n"
            )
        };
        let [earlier, later] = [page(9000, 0), page(9002, 2)].map(|page| Metrics::parse(&page));
        assert_eq!(later.since(&earlier).latency("etcd_a"), Some(Latency { mean: 0.125, p99: 0.5 }));
        assert_eq!(later.latency("etcd_a").unwrap().p99, 0.001);
        assert_eq!(later.since(&later).latency("etcd_a"), None);
        crate::fuzz::text(&[&page(1, 2)], |page| Metrics::parse(page).latency("etcd_a").is_some());
    }
}
