BEGIN TRANSACTION;
CREATE TABLE adapter_versions (
	name VARCHAR NOT NULL, 
	version INTEGER NOT NULL, 
	digest VARCHAR NOT NULL, 
	source VARCHAR NOT NULL, 
	rank INTEGER NOT NULL, 
	size BIGINT NOT NULL, 
	base VARCHAR NOT NULL, 
	created_at DOUBLE NOT NULL, 
	CONSTRAINT pk_adapter_versions PRIMARY KEY (name, version)
);
INSERT INTO "adapter_versions" VALUES('style',1,'37369973ada35ad4d5df2fdeeb7d1dbca1874aeafb4d2f5f85a4aa6f2170374e','/srv/appliance/imports/v1',2,64,'0321312e5143e670',1.79890666225945091254e+09);
INSERT INTO "adapter_versions" VALUES('style',2,'95d77093a4d2dc258c5af744b4a29241627416903892d7bf9535c583caddc749','/srv/appliance/imports/v2',2,64,'0321312e5143e670',1.79890666233147287372e+09);
CREATE TABLE adapters (
	number INTEGER NOT NULL, 
	name VARCHAR NOT NULL, 
	version INTEGER NOT NULL, 
	pinned BOOLEAN NOT NULL, 
	created_at DOUBLE NOT NULL, model VARCHAR DEFAULT 'default' NOT NULL, 
	CONSTRAINT pk_adapters PRIMARY KEY (number), 
	CONSTRAINT uq_adapters_name UNIQUE (name)
);
INSERT INTO "adapters" VALUES(1,'style',2,0,1.79890666225751018518e+09,'default');
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0009');
CREATE TABLE aliases (
	number INTEGER NOT NULL, 
	alias VARCHAR NOT NULL, 
	model VARCHAR NOT NULL, 
	created_at DOUBLE NOT NULL, 
	updated_at DOUBLE NOT NULL, 
	CONSTRAINT pk_aliases PRIMARY KEY (number), 
	CONSTRAINT uq_aliases_alias UNIQUE (alias)
);
INSERT INTO "aliases" VALUES(1,'gpt-4o','default',1.79890665691202735897e+09,1.79890665691202735897e+09);
CREATE TABLE audit (
	id INTEGER NOT NULL, 
	time DOUBLE NOT NULL, 
	actor VARCHAR NOT NULL, 
	actor_name VARCHAR NOT NULL, 
	action VARCHAR NOT NULL, 
	target VARCHAR NOT NULL, 
	outcome VARCHAR NOT NULL, 
	detail VARCHAR NOT NULL, 
	port VARCHAR NOT NULL, 
	count INTEGER NOT NULL, target_name VARCHAR DEFAULT '' NOT NULL, tenant VARCHAR DEFAULT '' NOT NULL, 
	CONSTRAINT pk_audit PRIMARY KEY (id)
);
INSERT INTO "audit" VALUES(1,1.79890665685931468013e+09,'key_22bf035cef36143c','admin-api-key','tenant.create','acme','success','spend_limit: null → "500"; alert_at: [0.8, 1.0] → [1e-06]; member_groups: [] → ["acme-members"]','admin',1,'','acme');
INSERT INTO "audit" VALUES(2,1.79890665689759802819e+09,'key_22bf035cef36143c','admin-api-key','model.update','default','success','prices {"input":"150","cached_input":"0.000007","output":"600.1"}','admin',1,'','');
INSERT INTO "audit" VALUES(3,1.79890665691177129743e+09,'key_22bf035cef36143c','admin-api-key','alias.set','gpt-4o','success','default','admin',1,'','');
INSERT INTO "audit" VALUES(4,1.79890665692094492908e+09,'key_22bf035cef36143c','admin-api-key','model.create','second','success','source "/srv/appliance/model", settings {"context_length":64}','admin',1,'','');
INSERT INTO "audit" VALUES(5,1.79890666206704139713e+09,'person_e50900c40b564c4c','member@example.com','session.sign_in','key_d3b7cc89453221bc','success','','admin',1,'member@example.com','acme');
INSERT INTO "audit" VALUES(6,1.79890666209464597695e+09,'key_22bf035cef36143c','admin-api-key','key.create','key_e5bd5450f34ae209','success','requests_per_minute: null → 6000; token_budget: null → 1000000; tenant: null → "acme"','admin',1,'team','acme');
INSERT INTO "audit" VALUES(7,1.79890666212350106237e+09,'key_22bf035cef36143c','admin-api-key','key.create','key_2cf3a450af5773a6','success','','admin',1,'revoked','key_2cf3a450af5773a6');
INSERT INTO "audit" VALUES(8,1798906662.13604,'key_22bf035cef36143c','admin-api-key','key.create','key_0b7810fd8e39cf53','success','','admin',1,'counted','key_0b7810fd8e39cf53');
INSERT INTO "audit" VALUES(9,1798906662.14738,'key_22bf035cef36143c','admin-api-key','key.revoke','key_2cf3a450af5773a6','success','','admin',1,'revoked','key_2cf3a450af5773a6');
INSERT INTO "audit" VALUES(10,1.79890666225014853474e+09,'key_22bf035cef36143c','admin-api-key','adapter.create','style','success','version 1','admin',1,'','');
INSERT INTO "audit" VALUES(11,1.79890666216538500782e+09,'key_22bf035cef36143c','admin-api-key','weights.update','step-1 wv_2a77aa379a65fa52','success','27,608 bytes of tensors','data',1,'','');
INSERT INTO "audit" VALUES(12,1.79890666231970071786e+09,'key_22bf035cef36143c','admin-api-key','adapter.update','style','success','version 2','admin',1,'','');
CREATE TABLE batch_lines (
	batch_id VARCHAR NOT NULL, 
	line INTEGER NOT NULL, 
	turn VARCHAR NOT NULL, 
	outcome VARCHAR NOT NULL, 
	custom_id BLOB NOT NULL, 
	data BLOB NOT NULL, 
	CONSTRAINT pk_batch_lines PRIMARY KEY (batch_id, line)
);
CREATE TABLE batches (
	number INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	key_id VARCHAR NOT NULL, 
	endpoint VARCHAR NOT NULL, 
	input_file_id VARCHAR NOT NULL, 
	output_file_id VARCHAR, 
	error_file_id VARCHAR, 
	output_seconds INTEGER NOT NULL, 
	status VARCHAR NOT NULL, 
	created_at DOUBLE NOT NULL, 
	expires_at DOUBLE NOT NULL, 
	reached JSON NOT NULL, 
	counts JSON NOT NULL, 
	errors JSON NOT NULL, 
	labels JSON NOT NULL, model VARCHAR, runner VARCHAR, 
	CONSTRAINT pk_batches PRIMARY KEY (number), 
	CONSTRAINT uq_batches_id UNIQUE (id)
);
INSERT INTO "batches" VALUES(1,'batch_98e3f2ceed875fc9b8eaedac','acme','key_e5bd5450f34ae209','/v1/completions','file-d0d4971e796795ed663cab08','file-98e3f2ceed875fc9b8eaedaco',NULL,2592000,'completed',1.79890666240379118925e+09,1.79899306240379118918e+09,'{"in_progress": 1798906662, "finalizing": 1798906662, "completed": 1798906662}','{"total": 1, "failed": 0, "input_tokens": 4, "cached_tokens": 0, "output_tokens": 3, "reasoning_tokens": 0, "completed": 1}','[]','{}','tiny','n81mo_d2');
CREATE TABLE budget_alerts (
	number INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	budget VARCHAR NOT NULL, 
	period VARCHAR NOT NULL, 
	period_start BIGINT NOT NULL, 
	"limit" VARCHAR NOT NULL, 
	used VARCHAR NOT NULL, 
	threshold DOUBLE NOT NULL, 
	created_at DOUBLE NOT NULL, 
	delivery VARCHAR NOT NULL, 
	delivery_error VARCHAR, 
	attempts INTEGER NOT NULL, 
	next_attempt_at DOUBLE, 
	CONSTRAINT pk_budget_alerts PRIMARY KEY (number), 
	CONSTRAINT uq_budget_alerts_id UNIQUE (id), 
	CONSTRAINT uq_budget_alerts_identity UNIQUE (tenant, budget, period, period_start, "limit", threshold)
);
INSERT INTO "budget_alerts" VALUES(1,'alert_3bb0219c1553b999','acme','spend_limit','life',0,'500','0.0024003',1.0e-06,1.79890666276684427259e+09,'none',NULL,0,NULL);
CREATE TABLE budget_holds (
	start_id VARCHAR NOT NULL, 
	key_id VARCHAR NOT NULL, 
	tokens BIGINT NOT NULL, cost VARCHAR DEFAULT '0' NOT NULL, 
	CONSTRAINT pk_budget_holds PRIMARY KEY (start_id, key_id)
);
CREATE TABLE cache_flushes (
	number INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	node VARCHAR NOT NULL, 
	tenant VARCHAR, 
	adapter VARCHAR, 
	tiers JSON, 
	tokens_freed BIGINT NOT NULL, 
	created_at DOUBLE NOT NULL, model VARCHAR, 
	CONSTRAINT pk_cache_flushes PRIMARY KEY (number), 
	CONSTRAINT uq_cache_flushes_id UNIQUE (id)
);
CREATE TABLE files (
	number INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	filename VARCHAR NOT NULL, 
	purpose VARCHAR NOT NULL, 
	bytes BIGINT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	expires_at DOUBLE, 
	is_deleted BOOLEAN NOT NULL, 
	CONSTRAINT pk_files PRIMARY KEY (number), 
	CONSTRAINT uq_files_id UNIQUE (id)
);
INSERT INTO "files" VALUES(1,'file-d0d4971e796795ed663cab08','acme','rows.jsonl','batch',102,1.79890666238054728505e+09,NULL,0);
INSERT INTO "files" VALUES(2,'file-98e3f2ceed875fc9b8eaedaco','acme','batch_98e3f2ceed875fc9b8eaedac_output.jsonl','batch_output',776,1.79890666266962862018e+09,NULL,0);
CREATE TABLE journal_cursors (
	segment VARCHAR NOT NULL, 
	applied_bytes BIGINT NOT NULL, 
	CONSTRAINT pk_journal_cursors PRIMARY KEY (segment)
);
INSERT INTO "journal_cursors" VALUES('1798906662178332846-1c020c97.jsonl',2764);
CREATE TABLE key_revision (
	id INTEGER NOT NULL, 
	revision INTEGER NOT NULL, 
	epoch VARCHAR NOT NULL, fleet_id VARCHAR, 
	CONSTRAINT pk_key_revision PRIMARY KEY (id)
);
INSERT INTO "key_revision" VALUES(1,12,'first',NULL);
CREATE TABLE keys (
	id VARCHAR NOT NULL, 
	number INTEGER NOT NULL, 
	revision INTEGER NOT NULL, 
	name VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	scopes JSON NOT NULL, 
	is_admin BOOLEAN NOT NULL, 
	models JSON, 
	prefix VARCHAR NOT NULL, 
	digest VARCHAR NOT NULL, 
	earlier JSON NOT NULL, 
	local BOOLEAN NOT NULL, 
	requests_per_minute BIGINT, 
	tokens_per_minute BIGINT, 
	max_concurrent BIGINT, 
	token_budget BIGINT, 
	budget_period VARCHAR, 
	weight DOUBLE NOT NULL, 
	created_at DOUBLE NOT NULL, 
	expires_at DOUBLE, 
	last_used_at DOUBLE, 
	revoked_at DOUBLE, counted_at DOUBLE, owner VARCHAR, is_session BOOLEAN DEFAULT 0 NOT NULL, lapses_at DOUBLE, 
	CONSTRAINT pk_keys PRIMARY KEY (id), 
	CONSTRAINT uq_keys_digest UNIQUE (digest), 
	CONSTRAINT uq_keys_number UNIQUE (number)
);
INSERT INTO "keys" VALUES('key_22bf035cef36143c',1,1,'admin-api-key','key_22bf035cef36143c','["admin"]',1,'null','sk-RqfD9K','2546a6dbba49f457a707e99ff62e92b3dddc50f7f0af039f932a3c06f3622264','{}',1,NULL,NULL,NULL,NULL,NULL,1.0,1.7989066565619122982e+09,NULL,NULL,NULL,NULL,NULL,0,NULL);
INSERT INTO "keys" VALUES('key_0c6ec44bdc687b56',2,1,'api-key','key_0c6ec44bdc687b56','["inference"]',0,'null','sk-VYOn8k','12db51a4e012bbd2662d7d1ac86fab414c9351dbb59601b355a9f48a25525f6d','{}',1,NULL,NULL,NULL,NULL,NULL,1.0,1.79890665656431388854e+09,NULL,1.79890666235948467254e+09,NULL,1.7989066626615552902e+09,NULL,0,NULL);
INSERT INTO "keys" VALUES('key_d3b7cc89453221bc',4,6,'member@example.com','acme','["inference", "member"]',0,'null','','46e4211299cf9bc0c300aaa3875b59740c07c6689ab81f87f7772c0fdd8c4ae5','{"7d8c51b10d89b27e476f5b8ebb168e404562450008361683492a112008cd1b62": 1798910262.0670414}',0,NULL,NULL,NULL,NULL,NULL,1.0,1.79890666207363510132e+09,NULL,NULL,NULL,NULL,'person_e50900c40b564c4c',1,NULL);
INSERT INTO "keys" VALUES('key_e5bd5450f34ae209',5,7,'team','acme','["inference"]',0,'null','sk-LVGa-G','27bb686a9b4790f745319cc4a6012bd42b0c04493387b6aa2667bbf885d2a397','{}',0,6000,NULL,NULL,1000000,NULL,1.0,1.79890666209945249555e+09,NULL,1.79890666318110752108e+09,NULL,1.79890666327577090259e+09,NULL,0,NULL);
INSERT INTO "keys" VALUES('key_2cf3a450af5773a6',6,10,'revoked','key_2cf3a450af5773a6','["inference"]',0,'null','sk-oFdlFe','8675aa7285e0ba7a3dca712a9ce8d994b863924caedb31de825dab5e8c7d5e9d','{}',0,NULL,NULL,NULL,NULL,NULL,1.0,1.79890666212583208083e+09,NULL,NULL,1.79890666214952564235e+09,NULL,NULL,0,NULL);
INSERT INTO "keys" VALUES('key_0b7810fd8e39cf53',7,9,'counted','key_0b7810fd8e39cf53','["inference"]',0,'null','sk-QvBRpU','896cce5f0ef772cb801dd2b4d2fac82be25b610dc33cd8c792cc8628e2e95dc7','{}',0,NULL,NULL,NULL,NULL,NULL,1.0,1.79890666213773441311e+09,NULL,1.79890666326206183434e+09,NULL,1.79890666327577090259e+09,NULL,0,NULL);
CREATE TABLE models (
	number INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	name VARCHAR NOT NULL, 
	deployment VARCHAR NOT NULL, 
	source VARCHAR NOT NULL, 
	revision VARCHAR, 
	"commit" VARCHAR, 
	settings JSON NOT NULL, 
	pinned BOOLEAN NOT NULL, 
	nodes JSON NOT NULL, 
	is_confined BOOLEAN NOT NULL, 
	listed_as VARCHAR, 
	created_at DOUBLE NOT NULL, prices JSON, 
	CONSTRAINT pk_models PRIMARY KEY (number), 
	CONSTRAINT uq_models_id UNIQUE (id), 
	CONSTRAINT uq_models_name UNIQUE (name)
);
INSERT INTO "models" VALUES(1,'model_d067fb78d6b3180d','default','default','',NULL,NULL,'{}',0,'[]',1,NULL,1.79890665689932918551e+09,'{"input": "150", "cached_input": "0.000007", "output": "600.1"}');
INSERT INTO "models" VALUES(2,'model_29eaf8467eac3510','second','d7c0810d','/srv/appliance/model',NULL,NULL,'{"context_length": 64}',0,'[]',1,NULL,1.79890665692118597034e+09,'null');
CREATE TABLE nodes (
	id VARCHAR NOT NULL, 
	version VARCHAR NOT NULL, 
	model VARCHAR NOT NULL, 
	state VARCHAR NOT NULL, 
	weight_version VARCHAR NOT NULL, 
	keys_revision INTEGER NOT NULL, 
	started_at DOUBLE NOT NULL, 
	seen_at DOUBLE NOT NULL, start_id VARCHAR, in_fleet BOOLEAN, clock_offset DOUBLE, adapters_revision INTEGER, adapters_error VARCHAR, adapters_held JSON, weights_origin VARCHAR, weights_id VARCHAR, weights_error VARCHAR, 
	CONSTRAINT pk_nodes PRIMARY KEY (id)
);
INSERT INTO "nodes" VALUES('appliance:34073','0.2.0','tiny','ready','step-1',12,1.7989066550949907303e+09,1.7989066623506035805e+09,'n81mo_d2',0,0.0,12,NULL,'[]',NULL,'wv_2a77aa379a65fa52',NULL);
CREATE TABLE people (
	number INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	issuer VARCHAR NOT NULL, 
	subject VARCHAR NOT NULL, 
	name VARCHAR NOT NULL, 
	groups JSON NOT NULL, 
	memberships JSON NOT NULL, 
	signed_in_at DOUBLE NOT NULL, 
	keys_lapse_at DOUBLE NOT NULL, 
	CONSTRAINT pk_people PRIMARY KEY (number), 
	CONSTRAINT uq_people_id UNIQUE (id), 
	CONSTRAINT uq_people_issuer_subject UNIQUE (issuer, subject)
);
INSERT INTO "people" VALUES(1,'person_e50900c40b564c4c','http://127.0.0.1:43529','member','member@example.com','["acme-members"]','{"acme": "member"}',1.79890666206704139713e+09,1.80149866206704139717e+09);
CREATE TABLE profiles (
	number INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	node VARCHAR NOT NULL, 
	engine VARCHAR NOT NULL, 
	status VARCHAR NOT NULL, 
	num_steps INTEGER, 
	duration_seconds DOUBLE, 
	activities JSON NOT NULL, 
	by_stage BOOLEAN NOT NULL, 
	summary JSON, 
	error VARCHAR, 
	created_at DOUBLE NOT NULL, 
	ended_at DOUBLE, model VARCHAR DEFAULT 'default' NOT NULL, 
	CONSTRAINT pk_profiles PRIMARY KEY (number), 
	CONSTRAINT uq_profiles_id UNIQUE (id)
);
CREATE TABLE response_contents (
	digest VARCHAR NOT NULL, 
	size BIGINT NOT NULL, 
	data VARCHAR NOT NULL, 
	CONSTRAINT pk_response_contents PRIMARY KEY (digest)
);
INSERT INTO "response_contents" VALUES('a271b0b634e11bc24a3f3559e7f71704',398,'{"content":[{"type":"output_text","text":"��G","annotations":[],"logprobs":[]}],"role":"assistant","status":"incomplete","type":"message"}');
INSERT INTO "response_contents" VALUES('cebee742b428a133ba06ad3c580b3e06',360,'{"content":[{"type":"input_text","text":"東京?"}],"role":"user","status":"completed","type":"message"}');
INSERT INTO "response_contents" VALUES('94f2fef7abaa93d8efb9968f35dbc75e',260,'null');
INSERT INTO "response_contents" VALUES('9b74278eecf73ba2383c66cb843ddcd5',299,'{"format":{"type":"text"},"verbosity":null}');
INSERT INTO "response_contents" VALUES('d30384941db87e0b42fe7f3503635ee3',262,'"auto"');
INSERT INTO "response_contents" VALUES('1204fd3cfe8d5f98b47a92d7409fa1e0',258,'[]');
INSERT INTO "response_contents" VALUES('fd5cf131d54f43b18e88165c1e6172b9',505,'{"index":0,"message":{"role":"assistant","content":" bytes","reasoning_content":null,"reasoning":null,"tool_calls":null},"logprobs":null,"finish_reason":"length","matched_stop":null,"weight_version":"step-1","token_ids":null,"prompt_token_ids":null}');
INSERT INTO "response_contents" VALUES('17376295dc4d260949afe3364042541a',292,'{"role":"user","content":"Größe?"}');
CREATE TABLE response_links (
	digest VARCHAR NOT NULL, 
	previous VARCHAR, 
	label VARCHAR NOT NULL, 
	content VARCHAR NOT NULL, 
	size INTEGER NOT NULL, 
	CONSTRAINT pk_response_links PRIMARY KEY (digest)
);
INSERT INTO "response_links" VALUES('7532f2e4f17959e2a0a2136ef7670f53',NULL,'"msg_2878d9321b3eb27787300e14"','cebee742b428a133ba06ad3c580b3e06',286);
INSERT INTO "response_links" VALUES('9a19d4325b2d8b3e603a8ebb5fbc15ed','7532f2e4f17959e2a0a2136ef7670f53','"msg_413c6c53ec1d3604e1a17d11ae5a97be00"','a271b0b634e11bc24a3f3559e7f71704',296);
INSERT INTO "response_links" VALUES('d421433186671abbf315b0e96528cb40',NULL,'tools','1204fd3cfe8d5f98b47a92d7409fa1e0',261);
INSERT INTO "response_links" VALUES('4dbc4ff6f0e975cc8ba7456899c2a1c6','d421433186671abbf315b0e96528cb40','text','9b74278eecf73ba2383c66cb843ddcd5',260);
INSERT INTO "response_links" VALUES('e47b3ce63ea645b897c5afc9d0f34da9','4dbc4ff6f0e975cc8ba7456899c2a1c6','tool_choice','d30384941db87e0b42fe7f3503635ee3',267);
INSERT INTO "response_links" VALUES('36f689c4536808bb7227cf92a1a91481','e47b3ce63ea645b897c5afc9d0f34da9','instructions','94f2fef7abaa93d8efb9968f35dbc75e',268);
INSERT INTO "response_links" VALUES('8cbbd85ff7df85d3c2edfdb283011e7a',NULL,'','17376295dc4d260949afe3364042541a',256);
INSERT INTO "response_links" VALUES('0b183e86623f1da2de80de3631156996','8cbbd85ff7df85d3c2edfdb283011e7a','','fd5cf131d54f43b18e88165c1e6172b9',256);
CREATE TABLE response_storage (
	tenant VARCHAR NOT NULL, 
	size BIGINT NOT NULL, 
	CONSTRAINT pk_response_storage PRIMARY KEY (tenant)
);
INSERT INTO "response_storage" VALUES('acme',6428);
CREATE TABLE stored_responses (
	id VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	status VARCHAR NOT NULL, 
	response VARCHAR NOT NULL, 
	is_finished BOOLEAN NOT NULL, 
	last_item VARCHAR, 
	last_field VARCHAR, 
	num_outputs INTEGER NOT NULL, 
	size BIGINT NOT NULL, 
	updated_at DOUBLE NOT NULL, 
	expires_at DOUBLE NOT NULL, kind VARCHAR DEFAULT 'response' NOT NULL, created_at DOUBLE, model VARCHAR, labels VARCHAR, 
	CONSTRAINT pk_stored_responses PRIMARY KEY (id)
);
INSERT INTO "stored_responses" VALUES('resp_413c6c53ec1d3604e1a17d11ae5a97be','acme','incomplete','{"model":"tiny","previous_response_id":null,"max_output_tokens":4,"temperature":null,"top_p":null,"parallel_tool_calls":true,"reasoning":{"effort":null},"top_logprobs":0,"metadata":{},"truncation":"disabled","store":true,"background":false,"id":"resp_413c6c53ec1d3604e1a17d11ae5a97be","object":"response","created_at":1798906663,"status":"incomplete","completed_at":null,"error":null,"incomplete_details":{"reason":"max_output_tokens"},"usage":{"input_tokens":18,"input_tokens_details":{"cached_tokens":1,"cache_write_tokens":0},"output_tokens":4,"output_tokens_details":{"reasoning_tokens":0},"total_tokens":22}}',1,'9a19d4325b2d8b3e603a8ebb5fbc15ed','36f689c4536808bb7227cf92a1a91481',1,869,1.79890666312062168122e+09,2.79890666312062549587e+09,'response',NULL,NULL,NULL);
INSERT INTO "stored_responses" VALUES('chatcmpl-a4e817d58389937675491d715c277def','acme','completed','{"id":"chatcmpl-a4e817d58389937675491d715c277def","created":1798906663,"model":"gpt-4o","object":"chat.completion","usage":{"prompt_tokens":18,"completion_tokens":2,"total_tokens":20,"prompt_tokens_details":{"cached_tokens":5},"completion_tokens_details":{"reasoning_tokens":0},"reasoning_tokens":0},"timings":{"tokenize_ms":8.34,"queue_ms":0.5,"prefill_ms":4.55,"decode_ms":1.88},"prompt_token_ids":null,"prompt_logprobs":null,"request_id":"4879374f27bcc0e15f312842bed57b3e","input_user":"u-1","store":true}',1,'0b183e86623f1da2de80de3631156996',NULL,1,775,1.79890666318601608279e+09,2.79890666318601942052e+09,'chat completion',1.79890666317365646364e+09,'gpt-4o','
["a","b"]
');
CREATE TABLE tenants (
	id VARCHAR NOT NULL, 
	number INTEGER NOT NULL, 
	revision INTEGER NOT NULL, 
	models JSON, 
	requests_per_minute BIGINT, 
	tokens_per_minute BIGINT, 
	max_concurrent BIGINT, 
	token_budget BIGINT, 
	budget_period VARCHAR, 
	created_at DOUBLE NOT NULL, 
	name VARCHAR NOT NULL, 
	spend_limit VARCHAR, 
	weight DOUBLE, 
	alert_at JSON NOT NULL, 
	webhook_url VARCHAR, 
	webhook_secret VARCHAR, 
	lead_groups JSON NOT NULL, 
	member_groups JSON NOT NULL, 
	CONSTRAINT pk_tenants PRIMARY KEY (id), 
	CONSTRAINT uq_tenants_name UNIQUE (name), 
	CONSTRAINT uq_tenants_number UNIQUE (number)
);
INSERT INTO "tenants" VALUES('tenant_af4f636948811a6c',3,2,'null',NULL,NULL,NULL,NULL,NULL,1.79890665687782144548e+09,'acme','500',NULL,'[1e-06]',NULL,NULL,'[]','["acme-members"]');
CREATE TABLE usage (
	period VARCHAR NOT NULL, 
	start BIGINT NOT NULL, 
	key_id VARCHAR NOT NULL, 
	model VARCHAR NOT NULL, 
	tenant VARCHAR NOT NULL, 
	requests BIGINT NOT NULL, 
	prompt_tokens BIGINT NOT NULL, 
	cached_tokens BIGINT NOT NULL, 
	completion_tokens BIGINT NOT NULL, 
	aborted_requests BIGINT NOT NULL, 
	aborted_tokens BIGINT NOT NULL, cost_micros BIGINT DEFAULT '0' NOT NULL, cost_picos BIGINT DEFAULT '0' NOT NULL, 
	CONSTRAINT pk_usage PRIMARY KEY (period, start, key_id, model, tenant)
)
 WITHOUT ROWID

;
INSERT INTO "usage" VALUES('day',1798848000,'key_0b7810fd8e39cf53','tiny','key_0b7810fd8e39cf53',1,5,0,3,0,0,2550,300000);
INSERT INTO "usage" VALUES('day',1798848000,'key_0c6ec44bdc687b56','style','key_0c6ec44bdc687b56',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('day',1798848000,'key_0c6ec44bdc687b56','tiny','key_0c6ec44bdc687b56',1,40,0,6,0,0,9600,600000);
INSERT INTO "usage" VALUES('day',1798848000,'key_e5bd5450f34ae209','tiny','acme',3,40,6,9,0,0,10500,900042);
INSERT INTO "usage" VALUES('day/all',1798848000,'','style','',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('day/all',1798848000,'','tiny','',5,85,6,18,0,0,22650,1800042);
INSERT INTO "usage" VALUES('day/tenant',1798848000,'','style','key_0c6ec44bdc687b56',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('day/tenant',1798848000,'','tiny','acme',3,40,6,9,0,0,10500,900042);
INSERT INTO "usage" VALUES('day/tenant',1798848000,'','tiny','key_0b7810fd8e39cf53',1,5,0,3,0,0,2550,300000);
INSERT INTO "usage" VALUES('day/tenant',1798848000,'','tiny','key_0c6ec44bdc687b56',1,40,0,6,0,0,9600,600000);
INSERT INTO "usage" VALUES('hour',1798905600,'key_0b7810fd8e39cf53','tiny','key_0b7810fd8e39cf53',1,5,0,3,0,0,2550,300000);
INSERT INTO "usage" VALUES('hour',1798905600,'key_0c6ec44bdc687b56','style','key_0c6ec44bdc687b56',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('hour',1798905600,'key_0c6ec44bdc687b56','tiny','key_0c6ec44bdc687b56',1,40,0,6,0,0,9600,600000);
INSERT INTO "usage" VALUES('hour',1798905600,'key_e5bd5450f34ae209','tiny','acme',3,40,6,9,0,0,10500,900042);
INSERT INTO "usage" VALUES('hour/all',1798905600,'','style','',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('hour/all',1798905600,'','tiny','',5,85,6,18,0,0,22650,1800042);
INSERT INTO "usage" VALUES('hour/tenant',1798905600,'','style','key_0c6ec44bdc687b56',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('hour/tenant',1798905600,'','tiny','acme',3,40,6,9,0,0,10500,900042);
INSERT INTO "usage" VALUES('hour/tenant',1798905600,'','tiny','key_0b7810fd8e39cf53',1,5,0,3,0,0,2550,300000);
INSERT INTO "usage" VALUES('hour/tenant',1798905600,'','tiny','key_0c6ec44bdc687b56',1,40,0,6,0,0,9600,600000);
INSERT INTO "usage" VALUES('life',0,'key_0b7810fd8e39cf53','tiny','key_0b7810fd8e39cf53',1,5,0,3,0,0,2550,300000);
INSERT INTO "usage" VALUES('life',0,'key_0c6ec44bdc687b56','style','key_0c6ec44bdc687b56',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('life',0,'key_0c6ec44bdc687b56','tiny','key_0c6ec44bdc687b56',1,40,0,6,0,0,9600,600000);
INSERT INTO "usage" VALUES('life',0,'key_e5bd5450f34ae209','tiny','acme',3,40,6,9,0,0,10500,900042);
INSERT INTO "usage" VALUES('life/all',0,'','style','',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('life/all',0,'','tiny','',5,85,6,18,0,0,22650,1800042);
INSERT INTO "usage" VALUES('life/tenant',0,'','style','key_0c6ec44bdc687b56',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('life/tenant',0,'','tiny','acme',3,40,6,9,0,0,10500,900042);
INSERT INTO "usage" VALUES('life/tenant',0,'','tiny','key_0b7810fd8e39cf53',1,5,0,3,0,0,2550,300000);
INSERT INTO "usage" VALUES('life/tenant',0,'','tiny','key_0c6ec44bdc687b56',1,40,0,6,0,0,9600,600000);
INSERT INTO "usage" VALUES('minute',1798906620,'key_0b7810fd8e39cf53','tiny','key_0b7810fd8e39cf53',1,5,0,3,0,0,2550,300000);
INSERT INTO "usage" VALUES('minute',1798906620,'key_0c6ec44bdc687b56','style','key_0c6ec44bdc687b56',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('minute',1798906620,'key_0c6ec44bdc687b56','tiny','key_0c6ec44bdc687b56',1,40,0,6,0,0,9600,600000);
INSERT INTO "usage" VALUES('minute',1798906620,'key_e5bd5450f34ae209','tiny','acme',3,40,6,9,0,0,10500,900042);
INSERT INTO "usage" VALUES('minute/all',1798906620,'','style','',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('minute/all',1798906620,'','tiny','',5,85,6,18,0,0,22650,1800042);
INSERT INTO "usage" VALUES('minute/tenant',1798906620,'','style','key_0c6ec44bdc687b56',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('minute/tenant',1798906620,'','tiny','acme',3,40,6,9,0,0,10500,900042);
INSERT INTO "usage" VALUES('minute/tenant',1798906620,'','tiny','key_0b7810fd8e39cf53',1,5,0,3,0,0,2550,300000);
INSERT INTO "usage" VALUES('minute/tenant',1798906620,'','tiny','key_0c6ec44bdc687b56',1,40,0,6,0,0,9600,600000);
INSERT INTO "usage" VALUES('month',1798761600,'key_0b7810fd8e39cf53','tiny','key_0b7810fd8e39cf53',1,5,0,3,0,0,2550,300000);
INSERT INTO "usage" VALUES('month',1798761600,'key_0c6ec44bdc687b56','style','key_0c6ec44bdc687b56',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('month',1798761600,'key_0c6ec44bdc687b56','tiny','key_0c6ec44bdc687b56',1,40,0,6,0,0,9600,600000);
INSERT INTO "usage" VALUES('month',1798761600,'key_e5bd5450f34ae209','tiny','acme',3,40,6,9,0,0,10500,900042);
INSERT INTO "usage" VALUES('month/all',1798761600,'','style','',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('month/all',1798761600,'','tiny','',5,85,6,18,0,0,22650,1800042);
INSERT INTO "usage" VALUES('month/tenant',1798761600,'','style','key_0c6ec44bdc687b56',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('month/tenant',1798761600,'','tiny','acme',3,40,6,9,0,0,10500,900042);
INSERT INTO "usage" VALUES('month/tenant',1798761600,'','tiny','key_0b7810fd8e39cf53',1,5,0,3,0,0,2550,300000);
INSERT INTO "usage" VALUES('month/tenant',1798761600,'','tiny','key_0c6ec44bdc687b56',1,40,0,6,0,0,9600,600000);
INSERT INTO "usage" VALUES('week',1798416000,'key_0b7810fd8e39cf53','tiny','key_0b7810fd8e39cf53',1,5,0,3,0,0,2550,300000);
INSERT INTO "usage" VALUES('week',1798416000,'key_0c6ec44bdc687b56','style','key_0c6ec44bdc687b56',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('week',1798416000,'key_0c6ec44bdc687b56','tiny','key_0c6ec44bdc687b56',1,40,0,6,0,0,9600,600000);
INSERT INTO "usage" VALUES('week',1798416000,'key_e5bd5450f34ae209','tiny','acme',3,40,6,9,0,0,10500,900042);
INSERT INTO "usage" VALUES('week/all',1798416000,'','style','',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('week/all',1798416000,'','tiny','',5,85,6,18,0,0,22650,1800042);
INSERT INTO "usage" VALUES('week/tenant',1798416000,'','style','key_0c6ec44bdc687b56',2,80,0,12,0,0,19200,1200000);
INSERT INTO "usage" VALUES('week/tenant',1798416000,'','tiny','acme',3,40,6,9,0,0,10500,900042);
INSERT INTO "usage" VALUES('week/tenant',1798416000,'','tiny','key_0b7810fd8e39cf53',1,5,0,3,0,0,2550,300000);
INSERT INTO "usage" VALUES('week/tenant',1798416000,'','tiny','key_0c6ec44bdc687b56',1,40,0,6,0,0,9600,600000);
CREATE TABLE usage_by_user (
	period VARCHAR NOT NULL, 
	start BIGINT NOT NULL, 
	tenant VARCHAR NOT NULL, 
	user VARCHAR NOT NULL, 
	key_id VARCHAR NOT NULL, 
	model VARCHAR NOT NULL, 
	requests BIGINT NOT NULL, 
	prompt_tokens BIGINT NOT NULL, 
	cached_tokens BIGINT NOT NULL, 
	completion_tokens BIGINT NOT NULL, 
	aborted_requests BIGINT NOT NULL, 
	aborted_tokens BIGINT NOT NULL, 
	cost_micros BIGINT NOT NULL, 
	cost_picos BIGINT NOT NULL, 
	CONSTRAINT pk_usage_by_user PRIMARY KEY (period, start, tenant, user, key_id, model)
)
 WITHOUT ROWID

;
INSERT INTO "usage_by_user" VALUES('day',1798848000,'acme','u-1','key_e5bd5450f34ae209','tiny',1,18,5,2,0,0,3150,200035);
INSERT INTO "usage_by_user" VALUES('hour',1798905600,'acme','u-1','key_e5bd5450f34ae209','tiny',1,18,5,2,0,0,3150,200035);
INSERT INTO "usage_by_user" VALUES('life',0,'acme','u-1','key_e5bd5450f34ae209','tiny',1,18,5,2,0,0,3150,200035);
INSERT INTO "usage_by_user" VALUES('minute',1798906620,'acme','u-1','key_e5bd5450f34ae209','tiny',1,18,5,2,0,0,3150,200035);
INSERT INTO "usage_by_user" VALUES('month',1798761600,'acme','u-1','key_e5bd5450f34ae209','tiny',1,18,5,2,0,0,3150,200035);
INSERT INTO "usage_by_user" VALUES('week',1798416000,'acme','u-1','key_e5bd5450f34ae209','tiny',1,18,5,2,0,0,3150,200035);
CREATE TABLE weight_choices (
	origin VARCHAR NOT NULL, 
	version JSON NOT NULL, 
	is_new BOOLEAN NOT NULL, 
	chosen_at DOUBLE NOT NULL, 
	CONSTRAINT pk_weight_choices PRIMARY KEY (origin)
);
CREATE TABLE weight_groups (
	number INTEGER NOT NULL, 
	node VARCHAR NOT NULL, 
	name VARCHAR NOT NULL, 
	master_address VARCHAR NOT NULL, 
	master_port INTEGER NOT NULL, 
	rank_offset INTEGER NOT NULL, 
	world_size INTEGER NOT NULL, 
	backend VARCHAR NOT NULL, 
	timeout_seconds DOUBLE NOT NULL, 
	created_at DOUBLE NOT NULL, 
	CONSTRAINT pk_weight_groups PRIMARY KEY (number), 
	CONSTRAINT uq_weight_groups_node_name UNIQUE (node, name)
);
CREATE TABLE weight_versions (
	number INTEGER NOT NULL, 
	id VARCHAR NOT NULL, 
	label VARCHAR NOT NULL, 
	origin VARCHAR NOT NULL, 
	source VARCHAR NOT NULL, 
	checksum VARCHAR, 
	recipe JSON, 
	created_at DOUBLE NOT NULL, 
	CONSTRAINT pk_weight_versions PRIMARY KEY (number), 
	CONSTRAINT uq_weight_versions_id UNIQUE (id)
);
INSERT INTO "weight_versions" VALUES(1,'wv_e5ff6393f6ccc0b0','default','46de38c4a3314db1','start','e11c06f7ed063d250722681acf79b457c82daa28f268decc0e15393a8ad69cf4','[]',1.79890665586518478389e+09);
INSERT INTO "weight_versions" VALUES(2,'wv_6ed968aca8303b87','default','03ce18600f4c60f4','start','e11c06f7ed063d250722681acf79b457c82daa28f268decc0e15393a8ad69cf4','[]',1.79890666171097731588e+09);
INSERT INTO "weight_versions" VALUES(3,'wv_2a77aa379a65fa52','step-1','46de38c4a3314db1','tensors','497e8d3b0f4c2fd970159f1529e81881c450f7d353c0b30d2c3004c5c6f1e967','[["/srv/appliance/data/weights/snapshots/46de38c4a3314db1-497e8d3b0f4c2fd970159f1529e81881c450f7d353c0b30d2c3004c5c6f1e967/model-00000.safetensors"]]',1.79890666217392969136e+09);
CREATE INDEX ix_audit_actor ON audit (actor);
CREATE INDEX ix_audit_target ON audit (target);
CREATE INDEX ix_audit_time ON audit (time);
CREATE INDEX ix_keys_is_admin ON keys (is_admin);
CREATE INDEX ix_keys_name ON keys (name);
CREATE INDEX ix_keys_revision ON keys (revision);
CREATE INDEX ix_profiles_status ON profiles (status);
CREATE INDEX ix_weight_versions_origin ON weight_versions (origin);
CREATE INDEX ix_batch_lines_turn ON batch_lines (batch_id, outcome, turn, line);
CREATE INDEX ix_batches_status ON batches (status);
CREATE INDEX ix_batches_tenant ON batches (tenant);
CREATE INDEX ix_files_tenant ON files (tenant);
CREATE INDEX ix_stored_responses_last_item ON stored_responses (last_item);
CREATE INDEX ix_stored_responses_last_field ON stored_responses (last_field);
CREATE INDEX ix_stored_responses_expires_at ON stored_responses (expires_at);
CREATE INDEX ix_response_links_previous ON response_links (previous);
CREATE INDEX ix_response_links_content ON response_links (content);
CREATE INDEX ix_stored_responses_tenant_kind_created_at_id ON stored_responses (tenant, kind, created_at, id);
CREATE INDEX ix_tenants_revision ON tenants (revision);
CREATE INDEX ix_keys_tenant ON keys (tenant);
CREATE INDEX ix_keys_owner ON keys (owner);
CREATE INDEX ix_budget_alerts_next_attempt_at ON budget_alerts (next_attempt_at);
CREATE INDEX ix_audit_target_name ON audit (target_name);
CREATE INDEX ix_audit_tenant ON audit (tenant);
COMMIT;
