-- The keys that wrap data keys, each wrapped by a provider's root key. The highest version is the current one.
create table postroad.keyring (
    version         bigint      primary key,
    made            timestamptz not null,
    max_age_seconds bigint      not null,
    root            text        not null,
    wrapped         text        not null
);

-- `id` is the hash of tenant and name. An erasure empties `version` and `wrapped`, and the row stays as its record.
create table postroad.subjects (
    id       uuid primary key,
    version  bigint references postroad.keyring,
    erasure  bigint,
    erased   timestamptz,
    verified timestamptz,
    tenant   text,
    name     text not null,
    wrapped  text,
    hold     text,
    why      text
);
create index subjects_version on postroad.subjects (version, id) where version is not null;
create index subjects_erasure on postroad.subjects (erasure) where erasure is not null;
create index subjects_unverified on postroad.subjects (erasure) where erasure is not null and verified is null;
create index subjects_held on postroad.subjects (id) where hold is not null;

-- Erasures lock it, so that they commit in the order of their numbers, and a cache that follows them misses none.
create table postroad.erasures (id integer primary key, last bigint not null);
insert into postroad.erasures values (1, 0);
