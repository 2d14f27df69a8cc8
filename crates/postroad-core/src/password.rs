//! A password that may rotate.

use std::pin::Pin;
use std::sync::Arc;

use crate::BoxError;

type Asking = Pin<Box<dyn Future<Output = Result<String, BoxError>> + Send>>;

/// The user's function that gives the present password.
#[derive(Clone)]
pub struct PasswordSource(Arc<dyn Fn() -> Asking + Send + Sync>);

impl PasswordSource {
    pub fn new<F, E>(source: impl Fn() -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = Result<String, E>> + Send + 'static,
        E: Into<BoxError>,
    {
        Self(Arc::new(move || {
            let password = source();
            Box::pin(async move { password.await.map_err(Into::into) })
        }))
    }

    pub async fn ask(&self) -> Result<String, BoxError> {
        self.0().await
    }
}

impl std::fmt::Debug for PasswordSource {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("PasswordSource")
    }
}
