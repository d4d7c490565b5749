//! Our OpenAPI document, and a page that shows it. The page's script is in the binary.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use swagger_ui_dist::{ApiDefinition, OpenApiSource, generate_routes};

const PATH: &str = "/api-doc/openapi.json";

pub fn routes() -> Router {
    let page = ApiDefinition {
        uri_prefix: "/docs",
        api_definition: OpenApiSource::Uri(PATH),
        title: Some(env!("CARGO_PKG_NAME")),
    };
    let document = ([(CONTENT_TYPE, "application/json")], include_str!("openapi.json"));
    generate_routes(page).route(PATH, get(document))
}
