//! The mean and spread of some measurements.

#[derive(Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    pub fn mean(&self) -> f64 {
        self.0.iter().sum::<f64>() / self.0.len() as f64
    }

    /// The sample standard deviation; 0 for a single value.
    pub fn deviation(&self) -> f64 {
        let mean = self.mean();
        (self.0.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (self.0.len().max(2) - 1) as f64)
            .sqrt()
    }

    pub fn error_of_mean(&self) -> f64 {
        self.deviation() / (self.0.len() as f64).sqrt()
    }

    pub fn max(&self) -> f64 {
        self.0.iter().copied().fold(f64::NEG_INFINITY, f64::max)
    }
}
