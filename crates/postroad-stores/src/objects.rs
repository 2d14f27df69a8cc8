//! The folders and buckets that archived events and large bodies are in.

use std::ops::Range;

use async_trait::async_trait;
use postroad_core::store::Objects;
use postroad_core::{Result, faults};
use url::Url;

/// The URL under which a location is stored. A path becomes absolute, since other processes will read it.
pub fn archive_location(given: &str) -> Result<String> {
    let refused = |why: &str| faults::BAD_STORE_URL.error(format!("cannot keep an archive there: {why}"));
    let url = match given.contains("://") {
        true => Url::parse(given).map_err(|error| refused(&error.to_string()))?,
        false => (std::path::absolute(given).ok().and_then(|path| Url::from_file_path(path).ok()))
            .ok_or_else(|| refused("that is not the path of a folder"))?,
    };
    if !url.username().is_empty() || url.password().is_some() || url.query().or(url.fragment()).is_some() {
        return Err(refused("its URL is stored, so it takes no options: set the AWS_* variables instead"));
    }
    match url.scheme() {
        "file" if url.to_file_path().is_ok() => {}
        "s3" if url.has_host() => {}
        _ => return Err(refused("give the path of a folder, or s3://BUCKET/PREFIX")),
    }
    Ok(url.as_str().trim_end_matches('/').into())
}

/// Opens each location when it is first used.
#[derive(Debug, Default)]
pub struct ObjectStores {
    #[cfg(feature = "archive")]
    open: std::sync::Mutex<std::collections::BTreeMap<String, opened::Opened>>,
}

#[cfg(not(feature = "archive"))]
const LACKING: &str = "this build has no archive: turn on postroad's feature `archive`";

#[cfg(not(feature = "archive"))]
#[async_trait]
impl Objects for ObjectStores {
    async fn put(&self, _: &str, _: &str, _: Vec<u8>) -> Result<(), String> {
        Err(LACKING.into())
    }

    async fn get(&self, _: &str, _: &str, _: Range<u64>) -> Result<Vec<u8>, String> {
        Err(LACKING.into())
    }
}

#[cfg(feature = "archive")]
mod opened {
    use std::sync::Arc;

    use object_store::local::LocalFileSystem;
    use object_store::path::Path;
    use object_store::{ObjectStore, ObjectStoreExt};
    use postroad_core::lock;

    use super::*;

    /// A store, and the prefix in it.
    pub type Opened = (Arc<dyn ObjectStore>, Path);

    fn open(location: &str) -> Result<Opened, Box<dyn std::error::Error>> {
        let url = Url::parse(location)?;
        let store: Arc<dyn ObjectStore> = match url.scheme() {
            // The rows are removed as soon as the write returns.
            "file" => Arc::new(LocalFileSystem::new().with_fsync(true)),
            #[cfg(feature = "archive-s3")]
            "s3" => {
                // Its callers retry, and say meanwhile what they are waiting for.
                let retry_timeout = std::time::Duration::from_secs(10);
                let retry = object_store::RetryConfig { max_retries: 2, retry_timeout, ..Default::default() };
                Arc::new(
                    object_store::aws::AmazonS3Builder::from_env()
                        .with_url(location)
                        .with_retry(retry)
                        .build()?,
                )
            }
            scheme => {
                return Err(format!(
                    "this build cannot open {scheme}://: turn on postroad's feature `archive-{scheme}`"
                )
                .into());
            }
        };
        Ok((store, Path::from_url_path(url.path())?))
    }

    impl ObjectStores {
        fn find(&self, location: &str, object: &str) -> Result<Opened, String> {
            let mut known = lock(&self.open);
            let (store, prefix) = match known.get(location) {
                Some(opened) => opened.clone(),
                None => open(location).map_err(|error| error.to_string())?,
            };
            known.insert(location.into(), (store.clone(), prefix.clone()));
            Ok((store, prefix.parts().chain(Path::from(object).parts()).collect()))
        }
    }

    #[async_trait]
    impl Objects for ObjectStores {
        async fn put(&self, location: &str, object: &str, bytes: Vec<u8>) -> Result<(), String> {
            let (store, path) = self.find(location, object)?;
            store.put(&path, bytes.into()).await.map(drop).map_err(|error| error.to_string())
        }

        async fn get(&self, location: &str, object: &str, bytes: Range<u64>) -> Result<Vec<u8>, String> {
            let (store, path) = self.find(location, object)?;
            store.get_range(&path, bytes).await.map(Vec::from).map_err(|error| match error {
                object_store::Error::NotFound { .. } => {
                    format!("{}: {error}", postroad_core::store::NO_OBJECT)
                }
                error => error.to_string(),
            })
        }
    }
}
