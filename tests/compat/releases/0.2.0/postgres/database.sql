SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.adapter_versions (
    name character varying NOT NULL,
    version integer NOT NULL,
    digest character varying NOT NULL,
    source character varying NOT NULL,
    rank integer NOT NULL,
    size bigint NOT NULL,
    base character varying NOT NULL,
    created_at double precision NOT NULL
);
CREATE TABLE public.adapters (
    number integer NOT NULL,
    name character varying NOT NULL,
    version integer NOT NULL,
    pinned boolean NOT NULL,
    created_at double precision NOT NULL,
    model character varying DEFAULT 'default'::character varying NOT NULL
);
CREATE SEQUENCE public.adapters_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.adapters_number_seq OWNED BY public.adapters.number;
CREATE TABLE public.alembic_version (
    version_num character varying(32) NOT NULL
);
CREATE TABLE public.aliases (
    number integer NOT NULL,
    alias character varying NOT NULL,
    model character varying NOT NULL,
    created_at double precision NOT NULL,
    updated_at double precision NOT NULL
);
CREATE SEQUENCE public.aliases_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.aliases_number_seq OWNED BY public.aliases.number;
CREATE TABLE public.audit (
    id integer NOT NULL,
    "time" double precision NOT NULL,
    actor character varying NOT NULL,
    actor_name character varying NOT NULL,
    action character varying NOT NULL,
    target character varying NOT NULL,
    outcome character varying NOT NULL,
    detail character varying NOT NULL,
    port character varying NOT NULL,
    count integer NOT NULL,
    target_name character varying DEFAULT ''::character varying NOT NULL,
    tenant character varying DEFAULT ''::character varying NOT NULL
);
CREATE SEQUENCE public.audit_id_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.audit_id_seq OWNED BY public.audit.id;
CREATE TABLE public.batch_lines (
    batch_id character varying NOT NULL,
    line integer NOT NULL,
    turn character varying NOT NULL,
    outcome character varying NOT NULL,
    custom_id bytea NOT NULL,
    data bytea NOT NULL
);
CREATE TABLE public.batches (
    number integer NOT NULL,
    id character varying NOT NULL,
    tenant character varying NOT NULL,
    key_id character varying NOT NULL,
    endpoint character varying NOT NULL,
    input_file_id character varying NOT NULL,
    output_file_id character varying,
    error_file_id character varying,
    output_seconds integer NOT NULL,
    status character varying NOT NULL,
    created_at double precision NOT NULL,
    expires_at double precision NOT NULL,
    reached json NOT NULL,
    counts json NOT NULL,
    errors json NOT NULL,
    labels json NOT NULL,
    model character varying,
    runner character varying
);
CREATE SEQUENCE public.batches_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.batches_number_seq OWNED BY public.batches.number;
CREATE TABLE public.budget_alerts (
    number integer NOT NULL,
    id character varying NOT NULL,
    tenant character varying NOT NULL,
    budget character varying NOT NULL,
    period character varying NOT NULL,
    period_start bigint NOT NULL,
    "limit" character varying NOT NULL,
    used character varying NOT NULL,
    threshold double precision NOT NULL,
    created_at double precision NOT NULL,
    delivery character varying NOT NULL,
    delivery_error character varying,
    attempts integer NOT NULL,
    next_attempt_at double precision
);
CREATE SEQUENCE public.budget_alerts_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.budget_alerts_number_seq OWNED BY public.budget_alerts.number;
CREATE TABLE public.budget_holds (
    start_id character varying NOT NULL,
    key_id character varying NOT NULL,
    tokens bigint NOT NULL,
    cost character varying DEFAULT '0'::character varying NOT NULL
);
CREATE TABLE public.cache_flushes (
    number integer NOT NULL,
    id character varying NOT NULL,
    node character varying NOT NULL,
    tenant character varying,
    adapter character varying,
    tiers json,
    tokens_freed bigint NOT NULL,
    created_at double precision NOT NULL,
    model character varying
);
CREATE SEQUENCE public.cache_flushes_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.cache_flushes_number_seq OWNED BY public.cache_flushes.number;
CREATE TABLE public.files (
    number integer NOT NULL,
    id character varying NOT NULL,
    tenant character varying NOT NULL,
    filename character varying NOT NULL,
    purpose character varying NOT NULL,
    bytes bigint NOT NULL,
    created_at double precision NOT NULL,
    expires_at double precision,
    is_deleted boolean NOT NULL
);
CREATE SEQUENCE public.files_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.files_number_seq OWNED BY public.files.number;
CREATE TABLE public.journal_cursors (
    segment character varying NOT NULL,
    applied_bytes bigint NOT NULL
);
CREATE TABLE public.key_revision (
    id integer NOT NULL,
    revision integer NOT NULL,
    epoch character varying NOT NULL,
    fleet_id character varying
);
CREATE TABLE public.keys (
    id character varying NOT NULL,
    number integer NOT NULL,
    revision integer NOT NULL,
    name character varying NOT NULL,
    tenant character varying NOT NULL,
    scopes json NOT NULL,
    is_admin boolean NOT NULL,
    models json,
    prefix character varying NOT NULL,
    digest character varying NOT NULL,
    earlier json NOT NULL,
    local boolean NOT NULL,
    requests_per_minute bigint,
    tokens_per_minute bigint,
    max_concurrent bigint,
    token_budget bigint,
    budget_period character varying,
    weight double precision NOT NULL,
    created_at double precision NOT NULL,
    expires_at double precision,
    last_used_at double precision,
    revoked_at double precision,
    counted_at double precision,
    owner character varying,
    is_session boolean DEFAULT false NOT NULL,
    lapses_at double precision
);
CREATE TABLE public.models (
    number integer NOT NULL,
    id character varying NOT NULL,
    name character varying NOT NULL,
    deployment character varying NOT NULL,
    source character varying NOT NULL,
    revision character varying,
    commit character varying,
    settings json NOT NULL,
    pinned boolean NOT NULL,
    nodes json NOT NULL,
    is_confined boolean NOT NULL,
    listed_as character varying,
    created_at double precision NOT NULL,
    prices json
);
CREATE SEQUENCE public.models_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.models_number_seq OWNED BY public.models.number;
CREATE TABLE public.nodes (
    id character varying NOT NULL,
    version character varying NOT NULL,
    model character varying NOT NULL,
    state character varying NOT NULL,
    weight_version character varying NOT NULL,
    keys_revision integer NOT NULL,
    started_at double precision NOT NULL,
    seen_at double precision NOT NULL,
    start_id character varying,
    in_fleet boolean,
    clock_offset double precision,
    adapters_revision integer,
    adapters_error character varying,
    adapters_held json,
    weights_origin character varying,
    weights_id character varying,
    weights_error character varying
);
CREATE TABLE public.people (
    number integer NOT NULL,
    id character varying NOT NULL,
    issuer character varying NOT NULL,
    subject character varying NOT NULL,
    name character varying NOT NULL,
    groups json NOT NULL,
    memberships json NOT NULL,
    signed_in_at double precision NOT NULL,
    keys_lapse_at double precision NOT NULL
);
CREATE SEQUENCE public.people_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.people_number_seq OWNED BY public.people.number;
CREATE TABLE public.profiles (
    number integer NOT NULL,
    id character varying NOT NULL,
    node character varying NOT NULL,
    engine character varying NOT NULL,
    status character varying NOT NULL,
    num_steps integer,
    duration_seconds double precision,
    activities json NOT NULL,
    by_stage boolean NOT NULL,
    summary json,
    error character varying,
    created_at double precision NOT NULL,
    ended_at double precision,
    model character varying DEFAULT 'default'::character varying NOT NULL
);
CREATE SEQUENCE public.profiles_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.profiles_number_seq OWNED BY public.profiles.number;
CREATE TABLE public.response_contents (
    digest character varying NOT NULL,
    size bigint NOT NULL,
    data character varying NOT NULL
);
CREATE TABLE public.response_links (
    digest character varying NOT NULL,
    previous character varying,
    label character varying NOT NULL,
    content character varying NOT NULL,
    size integer NOT NULL
);
CREATE TABLE public.response_storage (
    tenant character varying NOT NULL,
    size bigint NOT NULL
);
CREATE TABLE public.stored_responses (
    id character varying NOT NULL,
    tenant character varying NOT NULL,
    status character varying NOT NULL,
    response character varying NOT NULL,
    is_finished boolean NOT NULL,
    last_item character varying,
    last_field character varying,
    num_outputs integer NOT NULL,
    size bigint NOT NULL,
    updated_at double precision NOT NULL,
    expires_at double precision NOT NULL,
    kind character varying DEFAULT 'response'::character varying NOT NULL,
    created_at double precision,
    model character varying,
    labels character varying
);
CREATE TABLE public.tenants (
    id character varying NOT NULL,
    number integer NOT NULL,
    revision integer NOT NULL,
    models json,
    requests_per_minute bigint,
    tokens_per_minute bigint,
    max_concurrent bigint,
    token_budget bigint,
    budget_period character varying,
    created_at double precision NOT NULL,
    name character varying NOT NULL,
    spend_limit character varying,
    weight double precision,
    alert_at json NOT NULL,
    webhook_url character varying,
    webhook_secret character varying,
    lead_groups json NOT NULL,
    member_groups json NOT NULL
);
CREATE TABLE public.usage (
    period character varying NOT NULL,
    start bigint NOT NULL,
    key_id character varying NOT NULL,
    model character varying NOT NULL,
    tenant character varying NOT NULL,
    requests bigint NOT NULL,
    prompt_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    completion_tokens bigint NOT NULL,
    aborted_requests bigint NOT NULL,
    aborted_tokens bigint NOT NULL,
    cost_micros bigint DEFAULT '0'::bigint NOT NULL,
    cost_picos bigint DEFAULT '0'::bigint NOT NULL
);
CREATE TABLE public.usage_by_user (
    period character varying NOT NULL,
    start bigint NOT NULL,
    tenant character varying NOT NULL,
    "user" character varying NOT NULL,
    key_id character varying NOT NULL,
    model character varying NOT NULL,
    requests bigint NOT NULL,
    prompt_tokens bigint NOT NULL,
    cached_tokens bigint NOT NULL,
    completion_tokens bigint NOT NULL,
    aborted_requests bigint NOT NULL,
    aborted_tokens bigint NOT NULL,
    cost_micros bigint NOT NULL,
    cost_picos bigint NOT NULL
);
CREATE TABLE public.weight_choices (
    origin character varying NOT NULL,
    version json NOT NULL,
    is_new boolean NOT NULL,
    chosen_at double precision NOT NULL
);
CREATE TABLE public.weight_groups (
    number integer NOT NULL,
    node character varying NOT NULL,
    name character varying NOT NULL,
    master_address character varying NOT NULL,
    master_port integer NOT NULL,
    rank_offset integer NOT NULL,
    world_size integer NOT NULL,
    backend character varying NOT NULL,
    timeout_seconds double precision NOT NULL,
    created_at double precision NOT NULL
);
CREATE SEQUENCE public.weight_groups_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.weight_groups_number_seq OWNED BY public.weight_groups.number;
CREATE TABLE public.weight_versions (
    number integer NOT NULL,
    id character varying NOT NULL,
    label character varying NOT NULL,
    origin character varying NOT NULL,
    source character varying NOT NULL,
    checksum character varying,
    recipe json,
    created_at double precision NOT NULL
);
CREATE SEQUENCE public.weight_versions_number_seq
    AS integer
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1;
ALTER SEQUENCE public.weight_versions_number_seq OWNED BY public.weight_versions.number;
ALTER TABLE ONLY public.adapters ALTER COLUMN number SET DEFAULT nextval('public.adapters_number_seq'::regclass);
ALTER TABLE ONLY public.aliases ALTER COLUMN number SET DEFAULT nextval('public.aliases_number_seq'::regclass);
ALTER TABLE ONLY public.audit ALTER COLUMN id SET DEFAULT nextval('public.audit_id_seq'::regclass);
ALTER TABLE ONLY public.batches ALTER COLUMN number SET DEFAULT nextval('public.batches_number_seq'::regclass);
ALTER TABLE ONLY public.budget_alerts ALTER COLUMN number SET DEFAULT nextval('public.budget_alerts_number_seq'::regclass);
ALTER TABLE ONLY public.cache_flushes ALTER COLUMN number SET DEFAULT nextval('public.cache_flushes_number_seq'::regclass);
ALTER TABLE ONLY public.files ALTER COLUMN number SET DEFAULT nextval('public.files_number_seq'::regclass);
ALTER TABLE ONLY public.models ALTER COLUMN number SET DEFAULT nextval('public.models_number_seq'::regclass);
ALTER TABLE ONLY public.people ALTER COLUMN number SET DEFAULT nextval('public.people_number_seq'::regclass);
ALTER TABLE ONLY public.profiles ALTER COLUMN number SET DEFAULT nextval('public.profiles_number_seq'::regclass);
ALTER TABLE ONLY public.weight_groups ALTER COLUMN number SET DEFAULT nextval('public.weight_groups_number_seq'::regclass);
ALTER TABLE ONLY public.weight_versions ALTER COLUMN number SET DEFAULT nextval('public.weight_versions_number_seq'::regclass);
INSERT INTO public.adapter_versions VALUES ('style', 1, '37369973ada35ad4d5df2fdeeb7d1dbca1874aeafb4d2f5f85a4aa6f2170374e', '/srv/appliance/imports/v1', 2, 64, '0321312e5143e670', 1798906679.3615808);
INSERT INTO public.adapter_versions VALUES ('style', 2, '95d77093a4d2dc258c5af744b4a29241627416903892d7bf9535c583caddc749', '/srv/appliance/imports/v2', 2, 64, '0321312e5143e670', 1798906679.487528);
INSERT INTO public.adapters VALUES (1, 'style', 2, false, 1798906679.3566904, 'default');
INSERT INTO public.alembic_version VALUES ('0009');
INSERT INTO public.aliases VALUES (1, 'gpt-4o', 'default', 1798906673.4672768, 1798906673.4672768);
INSERT INTO public.audit VALUES (1, 1798906673.3749409, 'key_7a973699ca066af9', 'admin-api-key', 'tenant.create', 'acme', 'success', 'spend_limit: null → "500"; alert_at: [0.8, 1.0] → [1e-06]; member_groups: [] → ["acme-members"]', 'admin', 1, '', 'acme');
INSERT INTO public.audit VALUES (2, 1798906673.4358008, 'key_7a973699ca066af9', 'admin-api-key', 'model.update', 'default', 'success', 'prices {"input":"150","cached_input":"0.000007","output":"600.1"}', 'admin', 1, '', '');
INSERT INTO public.audit VALUES (3, 1798906673.4668822, 'key_7a973699ca066af9', 'admin-api-key', 'alias.set', 'gpt-4o', 'success', 'default', 'admin', 1, '', '');
INSERT INTO public.audit VALUES (4, 1798906673.4869392, 'key_7a973699ca066af9', 'admin-api-key', 'model.create', 'second', 'success', 'source "/srv/appliance/model", settings {"context_length":64}', 'admin', 1, '', '');
INSERT INTO public.audit VALUES (5, 1798906678.9915419, 'person_7be42bc8378482ec', 'member@example.com', 'session.sign_in', 'key_776969b9edfbd939', 'success', '', 'admin', 1, 'member@example.com', 'acme');
INSERT INTO public.audit VALUES (6, 1798906679.0308266, 'key_7a973699ca066af9', 'admin-api-key', 'key.create', 'key_f57abc5f8473dc42', 'success', 'requests_per_minute: null → 6000; token_budget: null → 1000000; tenant: null → "acme"', 'admin', 1, 'team', 'acme');
INSERT INTO public.audit VALUES (7, 1798906679.0977602, 'key_7a973699ca066af9', 'admin-api-key', 'key.create', 'key_0efa6acbd3a52db3', 'success', '', 'admin', 1, 'revoked', 'key_0efa6acbd3a52db3');
INSERT INTO public.audit VALUES (8, 1798906679.1502495, 'key_7a973699ca066af9', 'admin-api-key', 'key.create', 'key_4d1ad3da28b4fcac', 'success', '', 'admin', 1, 'counted', 'key_4d1ad3da28b4fcac');
INSERT INTO public.audit VALUES (9, 1798906679.1905098, 'key_7a973699ca066af9', 'admin-api-key', 'key.revoke', 'key_0efa6acbd3a52db3', 'success', '', 'admin', 1, 'revoked', 'key_0efa6acbd3a52db3');
INSERT INTO public.audit VALUES (10, 1798906679.3378093, 'key_7a973699ca066af9', 'admin-api-key', 'adapter.create', 'style', 'success', 'version 1', 'admin', 1, '', '');
INSERT INTO public.audit VALUES (11, 1798906679.231476, 'key_7a973699ca066af9', 'admin-api-key', 'weights.update', 'step-1 wv_43f26b0c9b80fb79', 'success', '27,608 bytes of tensors', 'data', 1, '', '');
INSERT INTO public.audit VALUES (12, 1798906679.4582107, 'key_7a973699ca066af9', 'admin-api-key', 'adapter.update', 'style', 'success', 'version 2', 'admin', 1, '', '');
INSERT INTO public.batches VALUES (1, 'batch_6b177326bf5b2d2974d0ab1a', 'acme', 'key_f57abc5f8473dc42', '/v1/completions', 'file-d57e190e29305443412a1b4b', 'file-6b177326bf5b2d2974d0ab1ao', NULL, 2592000, 'completed', 1798906679.5583675, 1798993079.5583675, '{"in_progress": 1798906679, "finalizing": 1798906679, "completed": 1798906679}', '{"total": 1, "failed": 0, "input_tokens": 4, "cached_tokens": 0, "output_tokens": 3, "reasoning_tokens": 0, "completed": 1}', '[]', '{}', 'tiny', 'y10dos9t');
INSERT INTO public.budget_alerts VALUES (1, 'alert_9104746667f0f71a', 'acme', 'spend_limit', 'life', 0, '500', '0.010500900042', 1e-06, 1798906681.3005455, 'none', NULL, 0, NULL);
INSERT INTO public.files VALUES (1, 'file-d57e190e29305443412a1b4b', 'acme', 'rows.jsonl', 'batch', 102, 1798906679.5313323, NULL, false);
INSERT INTO public.files VALUES (2, 'file-6b177326bf5b2d2974d0ab1ao', 'acme', 'batch_6b177326bf5b2d2974d0ab1a_output.jsonl', 'batch_output', 774, 1798906679.77642, NULL, false);
INSERT INTO public.journal_cursors VALUES ('1798906679248160166-ff071faa.jsonl', 2766);
INSERT INTO public.key_revision VALUES (1, 12, 'first', NULL);
INSERT INTO public.keys VALUES ('key_7a973699ca066af9', 1, 1, 'admin-api-key', 'key_7a973699ca066af9', '["admin"]', true, 'null', 'sk-wE0yyQ', '02066dfaa40099c2d3e7a1e3a34c5af0505f8ed7cacf6c78ad3332b3b93d762f', '{}', true, NULL, NULL, NULL, NULL, NULL, 1, 1798906672.994174, NULL, NULL, NULL, NULL, NULL, false, NULL);
INSERT INTO public.keys VALUES ('key_776969b9edfbd939', 4, 6, 'member@example.com', 'acme', '["inference", "member"]', false, 'null', '', 'd9967b2182fe4a7366cdd4a9f996e4a45ffaf57c98e4631a28bd331824af3fb9', '{"5869a874a84597e326f724f51213a45bfcf027764951cd27f9a77d84f66bbb26": 1798910278.9915419}', false, NULL, NULL, NULL, NULL, NULL, 1, 1798906679.0013473, NULL, NULL, NULL, NULL, 'person_7be42bc8378482ec', true, NULL);
INSERT INTO public.keys VALUES ('key_0efa6acbd3a52db3', 6, 10, 'revoked', 'key_0efa6acbd3a52db3', '["inference"]', false, 'null', 'sk-ZpNgiY', '598b9eb7ea91a53e3851b061e789cea903333c6a986898b25b0b16877e60e99d', '{}', false, NULL, NULL, NULL, NULL, NULL, 1, 1798906679.1079347, NULL, NULL, 1798906679.1977067, NULL, NULL, false, NULL);
INSERT INTO public.keys VALUES ('key_d6437d49ebe77f58', 2, 1, 'api-key', 'key_d6437d49ebe77f58', '["inference"]', false, 'null', 'sk-x1pLwS', '08a4609bc64802664467a8273c0aa77599ef056f562d3720e3cb828a585242cf', '{}', true, NULL, NULL, NULL, NULL, NULL, 1, 1798906672.9996667, NULL, 1798906679.5231774, NULL, 1798906679.759737, NULL, false, NULL);
INSERT INTO public.keys VALUES ('key_f57abc5f8473dc42', 5, 7, 'team', 'acme', '["inference"]', false, 'null', 'sk-zGlhs3', 'c06a1a38e32581891fe4da14630b355c1bb2584565b4b6d50ae9a0c27b41bd8f', '{}', false, 6000, NULL, NULL, 1000000, NULL, 1, 1798906679.039515, NULL, 1798906679.8518288, NULL, 1798906679.990121, NULL, false, NULL);
INSERT INTO public.keys VALUES ('key_4d1ad3da28b4fcac', 7, 9, 'counted', 'key_4d1ad3da28b4fcac', '["inference"]', false, 'null', 'sk-vlO6Q0', '6a4571537801ef7d9089dde5a349b48867e27e2c9e8e108c030cf82bba9d0f0f', '{}', false, NULL, NULL, NULL, NULL, NULL, 1, 1798906679.156751, NULL, 1798906679.9774919, NULL, 1798906680.006954, NULL, false, NULL);
INSERT INTO public.models VALUES (1, 'model_1c12bee42de480b6', 'default', 'default', '', NULL, NULL, '{}', false, '[]', true, NULL, 1798906673.4389215, '{"input": "150", "cached_input": "0.000007", "output": "600.1"}');
INSERT INTO public.models VALUES (2, 'model_449b1936d4564ef5', 'second', '1f14f226', '/srv/appliance/model', NULL, NULL, '{"context_length": 64}', false, '[]', true, NULL, 1798906673.4872863, 'null');
INSERT INTO public.nodes VALUES ('appliance:42801', '0.2.0', 'tiny', 'ready', 'step-1', 12, 1798906671.5912335, 1798906680.028752, 'y10dos9t', false, 0, 12, NULL, '[]', NULL, 'wv_43f26b0c9b80fb79', NULL);
INSERT INTO public.people VALUES (1, 'person_7be42bc8378482ec', 'http://127.0.0.1:40885', 'member', 'member@example.com', '["acme-members"]', '{"acme": "member"}', 1798906678.9915419, 1801498678.9915419);
INSERT INTO public.response_contents VALUES ('cebee742b428a133ba06ad3c580b3e06', 360, '{"content":[{"type":"input_text","text":"東京?"}],"role":"user","status":"completed","type":"message"}');
INSERT INTO public.response_contents VALUES ('a21ff74370bde86bab3182d6f7895425', 399, '{"content":[{"type":"output_text","text":"@�''�","annotations":[],"logprobs":[]}],"role":"assistant","status":"incomplete","type":"message"}');
INSERT INTO public.response_contents VALUES ('9b74278eecf73ba2383c66cb843ddcd5', 299, '{"format":{"type":"text"},"verbosity":null}');
INSERT INTO public.response_contents VALUES ('94f2fef7abaa93d8efb9968f35dbc75e', 260, 'null');
INSERT INTO public.response_contents VALUES ('d30384941db87e0b42fe7f3503635ee3', 262, '"auto"');
INSERT INTO public.response_contents VALUES ('1204fd3cfe8d5f98b47a92d7409fa1e0', 258, '[]');
INSERT INTO public.response_contents VALUES ('8e6d1df6398dc8fa505b0c96705eadfc', 507, '{"index":0,"message":{"role":"assistant","content":"row then","reasoning_content":null,"reasoning":null,"tool_calls":null},"logprobs":null,"finish_reason":"length","matched_stop":null,"weight_version":"step-1","token_ids":null,"prompt_token_ids":null}');
INSERT INTO public.response_contents VALUES ('17376295dc4d260949afe3364042541a', 292, '{"role":"user","content":"Größe?"}');
INSERT INTO public.response_links VALUES ('7532f2e4f17959e2a0a2136ef7670f53', NULL, '"msg_2878d9321b3eb27787300e14"', 'cebee742b428a133ba06ad3c580b3e06', 286);
INSERT INTO public.response_links VALUES ('4016f85aeabb91d9bafee96d44305842', '7532f2e4f17959e2a0a2136ef7670f53', '"msg_22f3adf417ba1763e00681b8d8bf4c1200"', 'a21ff74370bde86bab3182d6f7895425', 296);
INSERT INTO public.response_links VALUES ('d421433186671abbf315b0e96528cb40', NULL, 'tools', '1204fd3cfe8d5f98b47a92d7409fa1e0', 261);
INSERT INTO public.response_links VALUES ('4dbc4ff6f0e975cc8ba7456899c2a1c6', 'd421433186671abbf315b0e96528cb40', 'text', '9b74278eecf73ba2383c66cb843ddcd5', 260);
INSERT INTO public.response_links VALUES ('e47b3ce63ea645b897c5afc9d0f34da9', '4dbc4ff6f0e975cc8ba7456899c2a1c6', 'tool_choice', 'd30384941db87e0b42fe7f3503635ee3', 267);
INSERT INTO public.response_links VALUES ('36f689c4536808bb7227cf92a1a91481', 'e47b3ce63ea645b897c5afc9d0f34da9', 'instructions', '94f2fef7abaa93d8efb9968f35dbc75e', 268);
INSERT INTO public.response_links VALUES ('8cbbd85ff7df85d3c2edfdb283011e7a', NULL, '', '17376295dc4d260949afe3364042541a', 256);
INSERT INTO public.response_links VALUES ('9628cc6a671c2df7e243d20e85cbb35d', '8cbbd85ff7df85d3c2edfdb283011e7a', '', '8e6d1df6398dc8fa505b0c96705eadfc', 256);
INSERT INTO public.response_storage VALUES ('acme', 6431);
INSERT INTO public.stored_responses VALUES ('resp_22f3adf417ba1763e00681b8d8bf4c12', 'acme', 'incomplete', '{"model":"tiny","previous_response_id":null,"max_output_tokens":4,"temperature":null,"top_p":null,"parallel_tool_calls":true,"reasoning":{"effort":null},"top_logprobs":0,"metadata":{},"truncation":"disabled","store":true,"background":false,"id":"resp_22f3adf417ba1763e00681b8d8bf4c12","object":"response","created_at":1798906679,"status":"incomplete","completed_at":null,"error":null,"incomplete_details":{"reason":"max_output_tokens"},"usage":{"input_tokens":18,"input_tokens_details":{"cached_tokens":1,"cache_write_tokens":0},"output_tokens":4,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":22}}', true, '4016f85aeabb91d9bafee96d44305842', '36f689c4536808bb7227cf92a1a91481', 1, 869, 1798906679.825716, 2798906679.8259816, 'response', NULL, NULL, NULL);
INSERT INTO public.stored_responses VALUES ('chatcmpl-2cf848715ffa87f596d8a5ba889a0bf6', 'acme', 'completed', '{"id":"chatcmpl-2cf848715ffa87f596d8a5ba889a0bf6","created":1798906679,"model":"gpt-4o","object":"chat.completion","usage":{"prompt_tokens":18,"completion_tokens":2,"total_tokens":20,"prompt_tokens_details":{"cached_tokens":5},"completion_tokens_details":{"reasoning_tokens":0},"reasoning_tokens":0},"timings":{"tokenize_ms":7.23,"queue_ms":0.61,"prefill_ms":3.04,"decode_ms":1.9},"prompt_token_ids":null,"prompt_logprobs":null,"request_id":"f54769e23201ea9c99793128284c24b4","input_user":"u-1","store":true}', true, '9628cc6a671c2df7e243d20e85cbb35d', NULL, 1, 775, 1798906679.857997, 2798906679.8581595, 'chat completion', 1798906679.8458526, 'gpt-4o', '
["a","b"]
');
INSERT INTO public.tenants VALUES ('tenant_2577d09b2133520b', 3, 2, 'null', NULL, NULL, NULL, NULL, NULL, 1798906673.3910527, 'acme', '500', NULL, '[1e-06]', NULL, NULL, '[]', '["acme-members"]');
INSERT INTO public.usage VALUES ('day', 1798848000, 'key_d6437d49ebe77f58', 'tiny', 'key_d6437d49ebe77f58', 1, 40, 0, 6, 0, 0, 9600, 600000);
INSERT INTO public.usage VALUES ('day/tenant', 1798848000, '', 'tiny', 'key_d6437d49ebe77f58', 1, 40, 0, 6, 0, 0, 9600, 600000);
INSERT INTO public.usage VALUES ('hour', 1798905600, 'key_d6437d49ebe77f58', 'tiny', 'key_d6437d49ebe77f58', 1, 40, 0, 6, 0, 0, 9600, 600000);
INSERT INTO public.usage VALUES ('hour/tenant', 1798905600, '', 'tiny', 'key_d6437d49ebe77f58', 1, 40, 0, 6, 0, 0, 9600, 600000);
INSERT INTO public.usage VALUES ('life', 0, 'key_d6437d49ebe77f58', 'tiny', 'key_d6437d49ebe77f58', 1, 40, 0, 6, 0, 0, 9600, 600000);
INSERT INTO public.usage VALUES ('life/tenant', 0, '', 'tiny', 'key_d6437d49ebe77f58', 1, 40, 0, 6, 0, 0, 9600, 600000);
INSERT INTO public.usage VALUES ('minute', 1798906620, 'key_d6437d49ebe77f58', 'tiny', 'key_d6437d49ebe77f58', 1, 40, 0, 6, 0, 0, 9600, 600000);
INSERT INTO public.usage VALUES ('minute/tenant', 1798906620, '', 'tiny', 'key_d6437d49ebe77f58', 1, 40, 0, 6, 0, 0, 9600, 600000);
INSERT INTO public.usage VALUES ('month', 1798761600, 'key_d6437d49ebe77f58', 'tiny', 'key_d6437d49ebe77f58', 1, 40, 0, 6, 0, 0, 9600, 600000);
INSERT INTO public.usage VALUES ('month/tenant', 1798761600, '', 'tiny', 'key_d6437d49ebe77f58', 1, 40, 0, 6, 0, 0, 9600, 600000);
INSERT INTO public.usage VALUES ('week', 1798416000, 'key_d6437d49ebe77f58', 'tiny', 'key_d6437d49ebe77f58', 1, 40, 0, 6, 0, 0, 9600, 600000);
INSERT INTO public.usage VALUES ('week/tenant', 1798416000, '', 'tiny', 'key_d6437d49ebe77f58', 1, 40, 0, 6, 0, 0, 9600, 600000);
INSERT INTO public.usage VALUES ('day', 1798848000, 'key_4d1ad3da28b4fcac', 'tiny', 'key_4d1ad3da28b4fcac', 1, 5, 0, 3, 0, 0, 2550, 300000);
INSERT INTO public.usage VALUES ('day/all', 1798848000, '', 'tiny', '', 5, 85, 6, 18, 0, 0, 22650, 1800042);
INSERT INTO public.usage VALUES ('day/tenant', 1798848000, '', 'tiny', 'key_4d1ad3da28b4fcac', 1, 5, 0, 3, 0, 0, 2550, 300000);
INSERT INTO public.usage VALUES ('hour', 1798905600, 'key_4d1ad3da28b4fcac', 'tiny', 'key_4d1ad3da28b4fcac', 1, 5, 0, 3, 0, 0, 2550, 300000);
INSERT INTO public.usage VALUES ('hour/all', 1798905600, '', 'tiny', '', 5, 85, 6, 18, 0, 0, 22650, 1800042);
INSERT INTO public.usage VALUES ('hour/tenant', 1798905600, '', 'tiny', 'key_4d1ad3da28b4fcac', 1, 5, 0, 3, 0, 0, 2550, 300000);
INSERT INTO public.usage VALUES ('day', 1798848000, 'key_d6437d49ebe77f58', 'style', 'key_d6437d49ebe77f58', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('day/all', 1798848000, '', 'style', '', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('day/tenant', 1798848000, '', 'style', 'key_d6437d49ebe77f58', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('hour', 1798905600, 'key_d6437d49ebe77f58', 'style', 'key_d6437d49ebe77f58', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('hour/all', 1798905600, '', 'style', '', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('hour/tenant', 1798905600, '', 'style', 'key_d6437d49ebe77f58', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('life', 0, 'key_d6437d49ebe77f58', 'style', 'key_d6437d49ebe77f58', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('life/all', 0, '', 'style', '', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('life/tenant', 0, '', 'style', 'key_d6437d49ebe77f58', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('day', 1798848000, 'key_f57abc5f8473dc42', 'tiny', 'acme', 3, 40, 6, 9, 0, 0, 10500, 900042);
INSERT INTO public.usage VALUES ('day/tenant', 1798848000, '', 'tiny', 'acme', 3, 40, 6, 9, 0, 0, 10500, 900042);
INSERT INTO public.usage VALUES ('hour', 1798905600, 'key_f57abc5f8473dc42', 'tiny', 'acme', 3, 40, 6, 9, 0, 0, 10500, 900042);
INSERT INTO public.usage VALUES ('hour/tenant', 1798905600, '', 'tiny', 'acme', 3, 40, 6, 9, 0, 0, 10500, 900042);
INSERT INTO public.usage VALUES ('life', 0, 'key_f57abc5f8473dc42', 'tiny', 'acme', 3, 40, 6, 9, 0, 0, 10500, 900042);
INSERT INTO public.usage VALUES ('life/tenant', 0, '', 'tiny', 'acme', 3, 40, 6, 9, 0, 0, 10500, 900042);
INSERT INTO public.usage VALUES ('minute', 1798906620, 'key_f57abc5f8473dc42', 'tiny', 'acme', 3, 40, 6, 9, 0, 0, 10500, 900042);
INSERT INTO public.usage VALUES ('minute/tenant', 1798906620, '', 'tiny', 'acme', 3, 40, 6, 9, 0, 0, 10500, 900042);
INSERT INTO public.usage VALUES ('month', 1798761600, 'key_f57abc5f8473dc42', 'tiny', 'acme', 3, 40, 6, 9, 0, 0, 10500, 900042);
INSERT INTO public.usage VALUES ('month/tenant', 1798761600, '', 'tiny', 'acme', 3, 40, 6, 9, 0, 0, 10500, 900042);
INSERT INTO public.usage VALUES ('week', 1798416000, 'key_f57abc5f8473dc42', 'tiny', 'acme', 3, 40, 6, 9, 0, 0, 10500, 900042);
INSERT INTO public.usage VALUES ('week/tenant', 1798416000, '', 'tiny', 'acme', 3, 40, 6, 9, 0, 0, 10500, 900042);
INSERT INTO public.usage VALUES ('life', 0, 'key_4d1ad3da28b4fcac', 'tiny', 'key_4d1ad3da28b4fcac', 1, 5, 0, 3, 0, 0, 2550, 300000);
INSERT INTO public.usage VALUES ('life/all', 0, '', 'tiny', '', 5, 85, 6, 18, 0, 0, 22650, 1800042);
INSERT INTO public.usage VALUES ('life/tenant', 0, '', 'tiny', 'key_4d1ad3da28b4fcac', 1, 5, 0, 3, 0, 0, 2550, 300000);
INSERT INTO public.usage VALUES ('minute', 1798906620, 'key_4d1ad3da28b4fcac', 'tiny', 'key_4d1ad3da28b4fcac', 1, 5, 0, 3, 0, 0, 2550, 300000);
INSERT INTO public.usage VALUES ('minute/all', 1798906620, '', 'tiny', '', 5, 85, 6, 18, 0, 0, 22650, 1800042);
INSERT INTO public.usage VALUES ('minute/tenant', 1798906620, '', 'tiny', 'key_4d1ad3da28b4fcac', 1, 5, 0, 3, 0, 0, 2550, 300000);
INSERT INTO public.usage VALUES ('month', 1798761600, 'key_4d1ad3da28b4fcac', 'tiny', 'key_4d1ad3da28b4fcac', 1, 5, 0, 3, 0, 0, 2550, 300000);
INSERT INTO public.usage VALUES ('month/all', 1798761600, '', 'tiny', '', 5, 85, 6, 18, 0, 0, 22650, 1800042);
INSERT INTO public.usage VALUES ('month/tenant', 1798761600, '', 'tiny', 'key_4d1ad3da28b4fcac', 1, 5, 0, 3, 0, 0, 2550, 300000);
INSERT INTO public.usage VALUES ('week', 1798416000, 'key_4d1ad3da28b4fcac', 'tiny', 'key_4d1ad3da28b4fcac', 1, 5, 0, 3, 0, 0, 2550, 300000);
INSERT INTO public.usage VALUES ('week/all', 1798416000, '', 'tiny', '', 5, 85, 6, 18, 0, 0, 22650, 1800042);
INSERT INTO public.usage VALUES ('minute', 1798906620, 'key_d6437d49ebe77f58', 'style', 'key_d6437d49ebe77f58', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('minute/all', 1798906620, '', 'style', '', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('minute/tenant', 1798906620, '', 'style', 'key_d6437d49ebe77f58', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('month', 1798761600, 'key_d6437d49ebe77f58', 'style', 'key_d6437d49ebe77f58', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('month/all', 1798761600, '', 'style', '', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('month/tenant', 1798761600, '', 'style', 'key_d6437d49ebe77f58', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('week', 1798416000, 'key_d6437d49ebe77f58', 'style', 'key_d6437d49ebe77f58', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('week/all', 1798416000, '', 'style', '', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('week/tenant', 1798416000, '', 'style', 'key_d6437d49ebe77f58', 2, 80, 0, 12, 0, 0, 19200, 1200000);
INSERT INTO public.usage VALUES ('week/tenant', 1798416000, '', 'tiny', 'key_4d1ad3da28b4fcac', 1, 5, 0, 3, 0, 0, 2550, 300000);
INSERT INTO public.usage_by_user VALUES ('day', 1798848000, 'acme', 'u-1', 'key_f57abc5f8473dc42', 'tiny', 1, 18, 5, 2, 0, 0, 3150, 200035);
INSERT INTO public.usage_by_user VALUES ('hour', 1798905600, 'acme', 'u-1', 'key_f57abc5f8473dc42', 'tiny', 1, 18, 5, 2, 0, 0, 3150, 200035);
INSERT INTO public.usage_by_user VALUES ('life', 0, 'acme', 'u-1', 'key_f57abc5f8473dc42', 'tiny', 1, 18, 5, 2, 0, 0, 3150, 200035);
INSERT INTO public.usage_by_user VALUES ('minute', 1798906620, 'acme', 'u-1', 'key_f57abc5f8473dc42', 'tiny', 1, 18, 5, 2, 0, 0, 3150, 200035);
INSERT INTO public.usage_by_user VALUES ('month', 1798761600, 'acme', 'u-1', 'key_f57abc5f8473dc42', 'tiny', 1, 18, 5, 2, 0, 0, 3150, 200035);
INSERT INTO public.usage_by_user VALUES ('week', 1798416000, 'acme', 'u-1', 'key_f57abc5f8473dc42', 'tiny', 1, 18, 5, 2, 0, 0, 3150, 200035);
INSERT INTO public.weight_versions VALUES (1, 'wv_e5ff6393f6ccc0b0', 'default', '46de38c4a3314db1', 'start', 'e11c06f7ed063d250722681acf79b457c82daa28f268decc0e15393a8ad69cf4', '[]', 1798906671.6132581);
INSERT INTO public.weight_versions VALUES (2, 'wv_51373049951f00c3', 'default', '5a4cd9a265c93833', 'start', 'e11c06f7ed063d250722681acf79b457c82daa28f268decc0e15393a8ad69cf4', '[]', 1798906678.630941);
INSERT INTO public.weight_versions VALUES (3, 'wv_43f26b0c9b80fb79', 'step-1', '46de38c4a3314db1', 'tensors', '497e8d3b0f4c2fd970159f1529e81881c450f7d353c0b30d2c3004c5c6f1e967', '[["/srv/appliance/data/weights/snapshots/46de38c4a3314db1-497e8d3b0f4c2fd970159f1529e81881c450f7d353c0b30d2c3004c5c6f1e967/model-00000.safetensors"]]', 1798906679.2429907);
SELECT pg_catalog.setval('public.adapters_number_seq', 1, true);
SELECT pg_catalog.setval('public.aliases_number_seq', 1, true);
SELECT pg_catalog.setval('public.audit_id_seq', 12, true);
SELECT pg_catalog.setval('public.batches_number_seq', 1, true);
SELECT pg_catalog.setval('public.budget_alerts_number_seq', 1, true);
SELECT pg_catalog.setval('public.cache_flushes_number_seq', 1, false);
SELECT pg_catalog.setval('public.files_number_seq', 2, true);
SELECT pg_catalog.setval('public.models_number_seq', 2, true);
SELECT pg_catalog.setval('public.people_number_seq', 1, true);
SELECT pg_catalog.setval('public.profiles_number_seq', 1, false);
SELECT pg_catalog.setval('public.weight_groups_number_seq', 1, false);
SELECT pg_catalog.setval('public.weight_versions_number_seq', 3, true);
ALTER TABLE ONLY public.alembic_version
    ADD CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num);
ALTER TABLE ONLY public.adapter_versions
    ADD CONSTRAINT pk_adapter_versions PRIMARY KEY (name, version);
ALTER TABLE ONLY public.adapters
    ADD CONSTRAINT pk_adapters PRIMARY KEY (number);
ALTER TABLE ONLY public.aliases
    ADD CONSTRAINT pk_aliases PRIMARY KEY (number);
ALTER TABLE ONLY public.audit
    ADD CONSTRAINT pk_audit PRIMARY KEY (id);
ALTER TABLE ONLY public.batch_lines
    ADD CONSTRAINT pk_batch_lines PRIMARY KEY (batch_id, line);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT pk_batches PRIMARY KEY (number);
ALTER TABLE ONLY public.budget_alerts
    ADD CONSTRAINT pk_budget_alerts PRIMARY KEY (number);
ALTER TABLE ONLY public.budget_holds
    ADD CONSTRAINT pk_budget_holds PRIMARY KEY (start_id, key_id);
ALTER TABLE ONLY public.cache_flushes
    ADD CONSTRAINT pk_cache_flushes PRIMARY KEY (number);
ALTER TABLE ONLY public.files
    ADD CONSTRAINT pk_files PRIMARY KEY (number);
ALTER TABLE ONLY public.journal_cursors
    ADD CONSTRAINT pk_journal_cursors PRIMARY KEY (segment);
ALTER TABLE ONLY public.key_revision
    ADD CONSTRAINT pk_key_revision PRIMARY KEY (id);
ALTER TABLE ONLY public.keys
    ADD CONSTRAINT pk_keys PRIMARY KEY (id);
ALTER TABLE ONLY public.models
    ADD CONSTRAINT pk_models PRIMARY KEY (number);
ALTER TABLE ONLY public.nodes
    ADD CONSTRAINT pk_nodes PRIMARY KEY (id);
ALTER TABLE ONLY public.people
    ADD CONSTRAINT pk_people PRIMARY KEY (number);
ALTER TABLE ONLY public.profiles
    ADD CONSTRAINT pk_profiles PRIMARY KEY (number);
ALTER TABLE ONLY public.response_contents
    ADD CONSTRAINT pk_response_contents PRIMARY KEY (digest);
ALTER TABLE ONLY public.response_links
    ADD CONSTRAINT pk_response_links PRIMARY KEY (digest);
ALTER TABLE ONLY public.response_storage
    ADD CONSTRAINT pk_response_storage PRIMARY KEY (tenant);
ALTER TABLE ONLY public.stored_responses
    ADD CONSTRAINT pk_stored_responses PRIMARY KEY (id);
ALTER TABLE ONLY public.tenants
    ADD CONSTRAINT pk_tenants PRIMARY KEY (id);
ALTER TABLE ONLY public.usage
    ADD CONSTRAINT pk_usage PRIMARY KEY (period, start, key_id, model, tenant);
ALTER TABLE ONLY public.usage_by_user
    ADD CONSTRAINT pk_usage_by_user PRIMARY KEY (period, start, tenant, "user", key_id, model);
ALTER TABLE ONLY public.weight_choices
    ADD CONSTRAINT pk_weight_choices PRIMARY KEY (origin);
ALTER TABLE ONLY public.weight_groups
    ADD CONSTRAINT pk_weight_groups PRIMARY KEY (number);
ALTER TABLE ONLY public.weight_versions
    ADD CONSTRAINT pk_weight_versions PRIMARY KEY (number);
ALTER TABLE ONLY public.adapters
    ADD CONSTRAINT uq_adapters_name UNIQUE (name);
ALTER TABLE ONLY public.aliases
    ADD CONSTRAINT uq_aliases_alias UNIQUE (alias);
ALTER TABLE ONLY public.batches
    ADD CONSTRAINT uq_batches_id UNIQUE (id);
ALTER TABLE ONLY public.budget_alerts
    ADD CONSTRAINT uq_budget_alerts_id UNIQUE (id);
ALTER TABLE ONLY public.budget_alerts
    ADD CONSTRAINT uq_budget_alerts_identity UNIQUE (tenant, budget, period, period_start, "limit", threshold);
ALTER TABLE ONLY public.cache_flushes
    ADD CONSTRAINT uq_cache_flushes_id UNIQUE (id);
ALTER TABLE ONLY public.files
    ADD CONSTRAINT uq_files_id UNIQUE (id);
ALTER TABLE ONLY public.keys
    ADD CONSTRAINT uq_keys_digest UNIQUE (digest);
ALTER TABLE ONLY public.keys
    ADD CONSTRAINT uq_keys_number UNIQUE (number);
ALTER TABLE ONLY public.models
    ADD CONSTRAINT uq_models_id UNIQUE (id);
ALTER TABLE ONLY public.models
    ADD CONSTRAINT uq_models_name UNIQUE (name);
ALTER TABLE ONLY public.people
    ADD CONSTRAINT uq_people_id UNIQUE (id);
ALTER TABLE ONLY public.people
    ADD CONSTRAINT uq_people_issuer_subject UNIQUE (issuer, subject);
ALTER TABLE ONLY public.profiles
    ADD CONSTRAINT uq_profiles_id UNIQUE (id);
ALTER TABLE ONLY public.tenants
    ADD CONSTRAINT uq_tenants_name UNIQUE (name);
ALTER TABLE ONLY public.tenants
    ADD CONSTRAINT uq_tenants_number UNIQUE (number);
ALTER TABLE ONLY public.weight_groups
    ADD CONSTRAINT uq_weight_groups_node_name UNIQUE (node, name);
ALTER TABLE ONLY public.weight_versions
    ADD CONSTRAINT uq_weight_versions_id UNIQUE (id);
CREATE INDEX ix_audit_actor ON public.audit USING btree (actor);
CREATE INDEX ix_audit_target ON public.audit USING btree (target);
CREATE INDEX ix_audit_target_name ON public.audit USING btree (target_name);
CREATE INDEX ix_audit_tenant ON public.audit USING btree (tenant);
CREATE INDEX ix_audit_time ON public.audit USING btree ("time");
CREATE INDEX ix_batch_lines_turn ON public.batch_lines USING btree (batch_id, outcome, turn, line);
CREATE INDEX ix_batches_status ON public.batches USING btree (status);
CREATE INDEX ix_batches_tenant ON public.batches USING btree (tenant);
CREATE INDEX ix_budget_alerts_next_attempt_at ON public.budget_alerts USING btree (next_attempt_at);
CREATE INDEX ix_files_tenant ON public.files USING btree (tenant);
CREATE INDEX ix_keys_is_admin ON public.keys USING btree (is_admin);
CREATE INDEX ix_keys_name ON public.keys USING btree (name);
CREATE INDEX ix_keys_owner ON public.keys USING btree (owner);
CREATE INDEX ix_keys_revision ON public.keys USING btree (revision);
CREATE INDEX ix_keys_tenant ON public.keys USING btree (tenant);
CREATE INDEX ix_profiles_status ON public.profiles USING btree (status);
CREATE INDEX ix_response_links_content ON public.response_links USING btree (content);
CREATE INDEX ix_response_links_previous ON public.response_links USING btree (previous);
CREATE INDEX ix_stored_responses_expires_at ON public.stored_responses USING btree (expires_at);
CREATE INDEX ix_stored_responses_last_field ON public.stored_responses USING btree (last_field);
CREATE INDEX ix_stored_responses_last_item ON public.stored_responses USING btree (last_item);
CREATE INDEX ix_stored_responses_tenant_kind_created_at_id ON public.stored_responses USING btree (tenant, kind, created_at, id);
CREATE INDEX ix_tenants_revision ON public.tenants USING btree (revision);
CREATE INDEX ix_weight_versions_origin ON public.weight_versions USING btree (origin);
