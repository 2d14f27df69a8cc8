-- The tables of the PostgreSQL store, where they are explained. With one writer, an append places its own events.

create table postroad_streams (
    id      text    primary key,
    version integer not null,
    at      integer not null
) strict, without rowid;

create table postroad_events (
    position  integer primary key,
    version   integer not null,
    at        integer not null,
    stream_id text    not null,
    id        text    not null,
    stream    text    not null,
    tenant    text,
    type      text    not null,
    marks     text,
    meta      text,
    body      text,
    bytes     blob,
    unique (stream_id, version)
) strict;

create table postroad_event_ids (id text primary key) strict, without rowid;

create table postroad_segments (
    last     integer primary key,
    first    integer not null unique,
    began    integer not null,
    bytes    integer not null,
    checksum text    not null,
    location text    not null,
    object   text    not null
) strict;

create table postroad_extents (
    stream_id text    not null,
    version   integer not null,
    segment   integer not null,
    start     integer not null,
    stop      integer not null,
    checksum  text    not null,
    primary key (stream_id, version)
) strict, without rowid;

create table postroad_readers (
    name    text    not null,
    part    integer not null,
    version integer not null,
    state   text    not null,
    primary key (name, part)
) strict, without rowid;

create table postroad_documents (
    owner  text not null,
    folder text not null,
    tenant text not null,
    key    text not null,
    body   text,
    primary key (owner, folder, tenant, key)
) strict;

create view postroad_views as
select r.name, nullif(d.tenant, '') as tenant, d.key, d.body
from postroad_readers r
join postroad_documents d on d.owner = r.name and d.folder = 'view ' || json_extract(r.state, '$.generation')
where r.part = -1;
