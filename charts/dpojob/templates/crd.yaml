# Generated from api/dpojob_api by `make generate`. Do not edit.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: dpojobs.dpojob.dev
  annotations:
    helm.sh/resource-policy: keep
spec:
  group: dpojob.dev
  names:
    kind: DPOJob
    plural: dpojobs
    singular: dpojob
    shortNames:
    - dpo
  scope: Namespaced
  versions:
  - name: v1alpha1
    served: true
    storage: true
    subresources:
      status: {}
    additionalPrinterColumns:
    - name: Phase
      type: string
      jsonPath: .status.phase
      priority: 0
    - name: Step
      type: integer
      jsonPath: .status.training.step
      priority: 0
    - name: Loss
      type: number
      jsonPath: .status.training.metrics.loss
      priority: 0
    - name: Accuracy
      type: number
      jsonPath: .status.training.metrics.rewardAccuracy
      priority: 0
    - name: Restarts
      type: integer
      jsonPath: .status.restarts
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Total
      type: integer
      jsonPath: .status.training.totalSteps
      priority: 1
    - name: Activity
      type: string
      jsonPath: .status.training.activity
      priority: 1
    - name: Message
      type: string
      jsonPath: .status.message
      priority: 1
    schema:
      openAPIV3Schema:
        description: Tunes a language model on preference pairs, with DPO on DeepSpeed ZeRO.
        type: object
        required:
        - spec
        properties:
          apiVersion:
            type: string
          kind:
            type: string
          metadata:
            type: object
            properties:
              name:
                type: string
          spec:
            properties:
              model:
                properties:
                  source:
                    description: A Hub id (OWNER/NAME or hf://OWNER/NAME), or a folder (pvc://CLAIM/PATH, s3://BUCKET/KEY
                      or a path).
                    maxLength: 1024
                    minLength: 1
                    type: string
                  revision:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: 'A branch, tag or commit of a Hub model. Default: main.'
                  adapter:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: A LoRA adapter to start from, as a Hub id or a folder. With lora it goes on training, in
                      its own shape; without, it is merged into the model first.
                  chatTemplate:
                    maxLength: 131072
                    minLength: 1
                    type: string
                    description: A Jinja chat template to use in place of the tokenizer's. It is saved with the export.
                  trustRemoteCode:
                    default: false
                    description: Run the Python code that comes with the model.
                    type: boolean
                required:
                - source
                type: object
                x-kubernetes-validations:
                - fieldPath: .source
                  message: must be pvc://CLAIM/PATH, s3://BUCKET/KEY, hf://OWNER/NAME or a path, and a PATH or KEY cannot
                    contain '..'
                  rule: '!has(self.source) || !self.source.contains(''://'') || (self.source.matches(''^(pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/]+)*/?|hf://[A-Za-z0-9][-A-Za-z0-9_.]*/[A-Za-z0-9][-A-Za-z0-9_.]*)$'')
                    && !self.source.matches(''/[.][.](/|$)''))'
                - fieldPath: .adapter
                  message: must be pvc://CLAIM/PATH, s3://BUCKET/KEY, hf://OWNER/NAME or a path, and a PATH or KEY cannot
                    contain '..'
                  rule: '!has(self.adapter) || !self.adapter.contains(''://'') || (self.adapter.matches(''^(pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/]+)*/?|hf://[A-Za-z0-9][-A-Za-z0-9_.]*/[A-Za-z0-9][-A-Za-z0-9_.]*)$'')
                    && !self.adapter.matches(''/[.][.](/|$)''))'
                - fieldPath: .revision
                  message: applies only to a model on the Hub
                  rule: '!has(self.revision) || !self.source.matches(''^(pvc://|s3://|/)'')'
                description: The model to tune.
              reference:
                properties:
                  source:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'Another model with the same vocabulary, as a Hub id or a folder. Default: the starting model.'
                  sync:
                    properties:
                      everySteps:
                        default: 64
                        description: Steps between updates of the reference.
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                      alpha:
                        default: 0.6
                        description: Each update makes the reference alpha * policy + (1 - alpha) * reference.
                        exclusiveMinimum: true
                        maximum: 1
                        type: number
                        minimum: 0
                    type: object
                    description: Move the reference towards the model that trains (TR-DPO); {} takes the defaults.
                type: object
                x-kubernetes-validations:
                - fieldPath: .source
                  message: must be pvc://CLAIM/PATH, s3://BUCKET/KEY, hf://OWNER/NAME or a path, and a PATH or KEY cannot
                    contain '..'
                  rule: '!has(self.source) || !self.source.contains(''://'') || (self.source.matches(''^(pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/]+)*/?|hf://[A-Za-z0-9][-A-Za-z0-9_.]*/[A-Za-z0-9][-A-Za-z0-9_.]*)$'')
                    && !self.source.matches(''/[.][.](/|$)''))'
                description: 'The model that rewards are measured against. Default: the starting model, with its adapter.'
              data:
                properties:
                  train:
                    properties:
                      source:
                        description: A JSON, JSON Lines, Parquet, CSV or TSV file, a folder or a glob of them, or a save_to_disk
                          folder, as pvc://CLAIM/PATH, s3://BUCKET/KEY or a path. Or a Hub dataset, as hf://OWNER/NAME.
                        maxLength: 1024
                        minLength: 1
                        type: string
                      split:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: 'The split of a Hub dataset or a folder. Default: its only one; else train, or for eval,
                          validation or test.'
                      subset:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: 'The configuration or subfolder of a Hub dataset or a folder. Default: the dataset''s
                          own default.'
                      revision:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: 'A branch, tag or commit of a Hub dataset. Default: main.'
                    required:
                    - source
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .source
                      message: must be pvc://CLAIM/PATH, s3://BUCKET/KEY, hf://OWNER/NAME or a path, and a PATH or KEY cannot
                        contain '..'
                      rule: '!has(self.source) || !self.source.contains(''://'') || (self.source.matches(''^(pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/]+)*/?|hf://[A-Za-z0-9][-A-Za-z0-9_.]*/[A-Za-z0-9][-A-Za-z0-9_.]*)$'')
                        && !self.source.matches(''/[.][.](/|$)''))'
                    - fieldPath: .revision
                      message: applies only to a dataset on the Hub, given as hf://OWNER/NAME
                      rule: '!has(self.revision) || self.source.startsWith(''hf://'')'
                    description: The pairs to train on.
                  eval:
                    properties:
                      source:
                        description: A JSON, JSON Lines, Parquet, CSV or TSV file, a folder or a glob of them, or a save_to_disk
                          folder, as pvc://CLAIM/PATH, s3://BUCKET/KEY or a path. Or a Hub dataset, as hf://OWNER/NAME.
                        maxLength: 1024
                        minLength: 1
                        type: string
                      split:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: 'The split of a Hub dataset or a folder. Default: its only one; else train, or for eval,
                          validation or test.'
                      subset:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: 'The configuration or subfolder of a Hub dataset or a folder. Default: the dataset''s
                          own default.'
                      revision:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: 'A branch, tag or commit of a Hub dataset. Default: main.'
                    required:
                    - source
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .source
                      message: must be pvc://CLAIM/PATH, s3://BUCKET/KEY, hf://OWNER/NAME or a path, and a PATH or KEY cannot
                        contain '..'
                      rule: '!has(self.source) || !self.source.contains(''://'') || (self.source.matches(''^(pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/]+)*/?|hf://[A-Za-z0-9][-A-Za-z0-9_.]*/[A-Za-z0-9][-A-Za-z0-9_.]*)$'')
                        && !self.source.matches(''/[.][.](/|$)''))'
                    - fieldPath: .revision
                      message: applies only to a dataset on the Hub, given as hf://OWNER/NAME
                      rule: '!has(self.revision) || self.source.startsWith(''hf://'')'
                    description: Held-out pairs.
                  evalFraction:
                    exclusiveMaximum: true
                    exclusiveMinimum: true
                    type: number
                    description: The share of train's prompts to hold out, in place of eval. No prompt lands on both sides.
                    minimum: 0
                    maximum: 1
                  columns:
                    properties:
                      prompt:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The column with the prompt, as text or messages. In each of these names, a dot reaches
                          into an object.
                      input:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: A column with text to add to the prompt, after a blank line.
                      system:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The column with the system message.
                      chosen:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The column with the better answer.
                      rejected:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The column with the worse answer.
                      answers:
                        items:
                          maxLength: 253
                          minLength: 1
                          type: string
                        maxItems: 2
                        minItems: 2
                        type: array
                        description: Two columns with answers, in place of chosen and rejected. The label says which is better.
                      label:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The column that says which of two answers is better.
                      labelValues:
                        items:
                          maxLength: 253
                          minLength: 1
                          type: string
                        maxItems: 2
                        minItems: 2
                        type: array
                        description: 'The label that means the first answer, and the one that means the second. Default: the
                          ends of their columns'' names, such as a and b.'
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .answers
                      message: neither it, label nor labelValues can be set together with chosen or rejected
                      rule: '!(has(self.chosen) || has(self.rejected)) || !(has(self.answers) || has(self.label) || has(self.labelValues))'
                    - fieldPath: .rejected
                      message: must differ from chosen
                      rule: '!has(self.chosen) || !has(self.rejected) || self.chosen != self.rejected'
                    - fieldPath: .labelValues
                      message: must be two different values
                      rule: '!has(self.labelValues) || size(self.labelValues) != 2 || self.labelValues[0] != self.labelValues[1]'
                    description: The columns to read, where their names are not those of a known layout.
                  filters:
                    items:
                      properties:
                        column:
                          description: The column to test. A row with no value there is left out.
                          maxLength: 253
                          minLength: 1
                          type: string
                        min:
                          type: number
                          description: The lowest number to keep.
                        max:
                          type: number
                          description: The highest number to keep.
                        values:
                          items:
                            maxLength: 253
                            minLength: 1
                            type: string
                          maxItems: 256
                          minItems: 1
                          type: array
                          description: The values to keep, as text.
                      required:
                      - column
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .max
                        message: must be at least min
                        rule: '!has(self.min) || !has(self.max) || self.min <= self.max'
                    maxItems: 64
                    type: array
                    description: Tests that a row of train or eval must all pass.
                  maxSamples:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Take only this many of train's usable rows, from its start, before evalFraction splits them.
                  applyChatTemplate:
                    type: boolean
                    description: 'Whether rows of text become a user''s message and the assistant''s answers. Default: false
                      for TRL''s text layouts and for a model with no chat template, and otherwise true.'
                  maxLength:
                    default: 1024
                    description: The most tokens in a prompt and its longer answer together.
                    maximum: 16777216
                    minimum: 2
                    type: integer
                  maxPromptLength:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The most tokens in a prompt. A longer one loses its start.
                required:
                - train
                type: object
                x-kubernetes-validations:
                - fieldPath: .evalFraction
                  message: cannot be set together with eval
                  rule: '!(has(self.eval) && has(self.evalFraction))'
                - fieldPath: .maxPromptLength
                  message: must be less than maxLength
                  rule: '!has(self.maxPromptLength) || self.maxPromptLength < self.maxLength'
                description: The preference pairs; with online, the prompts.
              loss:
                properties:
                  type:
                    default: sigmoid
                    description: The loss, by its name in TRL.
                    enum:
                    - sigmoid
                    - sigmoid_norm
                    - hinge
                    - ipo
                    - exo_pair
                    - nca_pair
                    - robust
                    - udpo
                    - bco_pair
                    - sppo_hard
                    - aot
                    - aot_unpaired
                    - apo_zero
                    - apo_down
                    - discopop
                    - sft
                    type: string
                  beta:
                    default: 0.1
                    description: How strongly the model is held to the reference.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  labelSmoothing:
                    default: 0
                    description: The share of labels taken to be wrong, below 0.5. For robust, udpo, aot and aot_unpaired;
                      exo_pair needs it.
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    maximum: 1
                  sftWeight:
                    default: 0
                    description: Adds this times the chosen answers' negative log-likelihood per token (RPO).
                    minimum: 0
                    type: number
                  routerAuxWeight:
                    default: 0
                    description: 'For a mixture of experts: adds this times the router''s load-balancing loss to what is minimized.'
                    minimum: 0
                    type: number
                type: object
                x-kubernetes-validations:
                - fieldPath: .labelSmoothing
                  message: must be less than 0.5
                  rule: '!has(self.labelSmoothing) || self.labelSmoothing < 0.5'
                - fieldPath: .labelSmoothing
                  message: 'has no effect on this type of loss. Use one of: robust, udpo, exo_pair, aot, aot_unpaired'
                  rule: '!has(self.labelSmoothing) || self.labelSmoothing <= 0.0 || self.type in [''robust'', ''udpo'', ''exo_pair'',
                    ''aot'', ''aot_unpaired'']'
                - fieldPath: .labelSmoothing
                  message: must be above 0 for exo_pair; its paper uses 0.001
                  rule: '!has(self.type) || self.type != ''exo_pair'' || self.labelSmoothing > 0.0'
                default: {}
                description: The objective.
              lora:
                properties:
                  rank:
                    description: 'The rank of each adapter. Default: 16.'
                    maximum: 65536
                    minimum: 1
                    type: integer
                  alpha:
                    description: 'The adapter''s output is scaled by alpha / rank. Default: 32.'
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  dropout:
                    description: 'Dropout on the adapter''s input. Default: 0.'
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    maximum: 1
                  targetModules:
                    description: 'Names of the modules to adapt, such as q_proj. all-linear means every linear layer but the
                      output head. Default: [all-linear].'
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 256
                    minItems: 1
                    type: array
                  modulesToSave:
                    description: 'Names of modules to train whole and save with the adapter, such as embed_tokens. Tied ones
                      stay tied. Default: [].'
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 256
                    type: array
                type: object
                x-kubernetes-validations:
                - fieldPath: .targetModules
                  message: all-linear must be the only entry
                  rule: '!has(self.targetModules) || size(self.targetModules) == 1 || !(''all-linear'' in self.targetModules)'
                description: Train a LoRA adapter; {} takes the defaults. With neither lora nor lisa, all weights train.
              lisa:
                properties:
                  activeLayers:
                    default: 2
                    description: How many layers train at a time. Everything outside the layers, such as the embedding, always
                      trains.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  everySteps:
                    default: 20
                    description: Steps between draws of the layers.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                type: object
                description: Train a few layers at a time, drawn at random (LISA); {} takes the defaults.
              online:
                properties:
                  judge:
                    properties:
                      similarity:
                        properties:
                          column:
                            description: The column with the answer to come close to.
                            maxLength: 253
                            minLength: 1
                            type: string
                        required:
                        - column
                        type: object
                        description: The answer with the higher edit similarity to a column wins.
                      rewardModel:
                        properties:
                          source:
                            description: A sequence-classification model with one output, as a Hub id or a folder.
                            maxLength: 1024
                            minLength: 1
                            type: string
                        required:
                        - source
                        type: object
                        x-kubernetes-validations:
                        - fieldPath: .source
                          message: must be pvc://CLAIM/PATH, s3://BUCKET/KEY, hf://OWNER/NAME or a path, and a PATH or KEY
                            cannot contain '..'
                          rule: '!has(self.source) || !self.source.contains(''://'') || (self.source.matches(''^(pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/]+)*/?|hf://[A-Za-z0-9][-A-Za-z0-9_.]*/[A-Za-z0-9][-A-Za-z0-9_.]*)$'')
                            && !self.source.matches(''/[.][.](/|$)''))'
                        description: The answer with the higher reward wins.
                      python:
                        properties:
                          function:
                            description: FILE.py:NAME, a function with the signature of TRL's reward functions. FILE is a
                              location, or a key of configMap.
                            maxLength: 1024
                            minLength: 1
                            type: string
                          configMap:
                            maxLength: 253
                            pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                            type: string
                            description: A ConfigMap in the job's namespace that holds the file.
                        required:
                        - function
                        type: object
                        x-kubernetes-validations:
                        - fieldPath: .function
                          message: must be FILE.py:NAME, such as judges.py:score
                          rule: self.__function__.matches('^.+[.]py:[A-Za-z_][A-Za-z0-9_]*$')
                        - fieldPath: .function
                          message: must start with a key of configMap, and no folder
                          rule: '!has(self.configMap) || self.__function__.matches(''^[-._A-Za-z0-9]+:[^:]+$'')'
                        - fieldPath: .function
                          message: must be pvc://CLAIM/PATH, s3://BUCKET/KEY or a path, and a PATH or KEY cannot contain '..'
                          rule: '!has(self.__function__) || !self.__function__.contains(''://'') || (self.__function__.matches(''^(pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/]+)*/?)$'')
                            && !self.__function__.matches(''/[.][.](/|$)''))'
                        description: The answer to which your function gives the higher score wins.
                      http:
                        properties:
                          url:
                            description: The base URL of an OpenAI-compatible API, such as http://judge:8000/v1.
                            maxLength: 1024
                            minLength: 1
                            type: string
                          model:
                            description: The model's name at that API.
                            maxLength: 253
                            minLength: 1
                            type: string
                          apiKeySecret:
                            properties:
                              name:
                                description: The Secret's name, in the job's namespace.
                                maxLength: 253
                                pattern: ^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$
                                type: string
                              key:
                                description: The key to read.
                                maxLength: 253
                                minLength: 1
                                type: string
                            required:
                            - name
                            - key
                            type: object
                            description: Where the API's key is. It becomes DPOJOB_JUDGE_API_KEY, which `dpojob run` takes
                              from its own environment.
                          instructions:
                            maxLength: 65536
                            minLength: 1
                            type: string
                            description: 'What makes an answer better. Default: being more correct, helpful and honest.'
                          parameters:
                            properties:
                              model:
                                type: string
                                x-kubernetes-validations:
                                - message: is set by dpojob
                                  rule: 'false'
                              messages:
                                items:
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                type: array
                                x-kubernetes-validations:
                                - message: is set by dpojob
                                  rule: 'false'
                              stream:
                                type: boolean
                                x-kubernetes-validations:
                                - message: is set by dpojob
                                  rule: 'false'
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            description: More fields for each request, such as max_tokens. temperature is 0 unless set here.
                          timeoutSeconds:
                            default: 60
                            description: How long to wait for each reply.
                            maximum: 3600
                            minimum: 1
                            type: integer
                          retries:
                            default: 5
                            description: Further tries after a timeout, a lost connection, or HTTP 408, 409, 429 or 5xx.
                            maximum: 100
                            minimum: 0
                            type: integer
                          concurrency:
                            default: 16
                            description: The most requests under way at once, over all ranks.
                            maximum: 1024
                            minimum: 1
                            type: integer
                        required:
                        - url
                        - model
                        type: object
                        x-kubernetes-validations:
                        - fieldPath: .url
                          message: must be http://HOST/PATH or https://HOST/PATH, with no user, password or query
                          rule: self.url.matches('^https?://[^/@?# ]+(/[^?# ]*)?$')
                        description: A language model behind an API compares the two, in both orders.
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .similarity
                      message: set exactly one of similarity, rewardModel, python, http
                      rule: '(has(self.similarity) ? 1 : 0) + (has(self.rewardModel) ? 1 : 0) + (has(self.python) ? 1 : 0)
                        + (has(self.http) ? 1 : 0) == 1'
                    description: What picks the better answer.
                  maxNewTokens:
                    default: 128
                    description: The most tokens in an answer. A prompt keeps at most the rest of data.maxLength.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  temperature:
                    default: 0.9
                    description: The sampling temperature. No top-k, top-p or penalty applies.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  gatherWeights:
                    type: boolean
                    description: 'Under ZeRO-3, whether each rank holds the whole model while it writes, which is much faster.
                      It does not change the answers. Default: true where the model fits.'
                required:
                - judge
                type: object
                description: The model writes two answers to each prompt, and a judge picks one.
              training:
                properties:
                  globalBatchSize:
                    default: 32
                    description: Pairs in one optimizer step, over all ranks; with online, prompts.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  microBatchTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'The most tokens in one forward pass on one rank; a longer pair runs alone. It changes memory
                      and speed, not the result. Default: what the trainer estimates to fit, up to 16384 on GPUs and 1024
                      on CPUs.'
                  epochs:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Passes over the data. Default: 1, unless maxSteps is set.'
                  maxSteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The number of steps, in place of epochs. It takes as many epochs as it needs.
                  evalEverySteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Evaluate this often, as well as at the start and the end.
                  packing:
                    default: true
                    description: Pack pairs with no padding, and compute each prompt once, where the model allows it.
                    type: boolean
                  learningRate:
                    exclusiveMinimum: true
                    type: number
                    description: 'The peak learning rate. Default: 5e-7, or 5e-6 with lora.'
                    minimum: 0
                  optimizer:
                    default: adamw
                    description: The optimizer, with torch's defaults.
                    enum:
                    - adamw
                    - rmsprop
                    type: string
                  schedule:
                    default: cosine
                    description: How the learning rate falls after warm-up.
                    enum:
                    - cosine
                    - linear
                    - constant
                    type: string
                  warmupSteps:
                    default: 0
                    description: Steps over which the learning rate rises from zero. It must be less than the number of steps.
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                  warmupRatio:
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    description: Warm-up as a share of all steps, in place of warmupSteps. It never takes the last step.
                    maximum: 1
                  weightDecay:
                    default: 0
                    description: Weight decay for matrices. Biases and norms do not decay.
                    minimum: 0
                    type: number
                  maxGradNorm:
                    default: 1.0
                    description: Clip gradients to this norm. 0 turns clipping off.
                    minimum: 0
                    type: number
                  precision:
                    default: auto
                    description: The type of weights and activations. auto is bf16 on GPUs that have it, and fp32 elsewhere.
                    enum:
                    - auto
                    - bf16
                    - fp16
                    - fp32
                    type: string
                  gradientCheckpointing:
                    type: boolean
                    description: 'Recompute activations in the backward pass, to save memory. It changes memory and speed,
                      not the result. Default: only if the memory plan leaves too small a micro-batch without it, or the job
                      has run out of memory.'
                  seed:
                    default: 42
                    description: Seeds the order of the pairs, the held-out split, LoRA's first weights and dropout, LISA's
                      layers, and online answers.
                    maximum: 4294967295
                    minimum: 0
                    type: integer
                  resumeFrom:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: A checkpoint of another run to carry on from, such as pvc://work/run1/checkpoints/step-00000200.
                      The job takes its weights, optimizer, reference and step, and may have more steps, another learning
                      rate or other data.
                  reportTo:
                    default: []
                    description: 'Trackers that get the metrics, as one run across restarts: any of tensorboard, wandb and
                      mlflow. Their own variables, in workers.env, say where.'
                    items:
                      enum:
                      - tensorboard
                      - wandb
                      - mlflow
                      type: string
                    maxItems: 3
                    type: array
                type: object
                x-kubernetes-validations:
                - fieldPath: .maxSteps
                  message: cannot be set together with epochs
                  rule: '!(has(self.epochs) && has(self.maxSteps))'
                - fieldPath: .warmupRatio
                  message: cannot be set together with warmupSteps
                  rule: '!has(self.warmupRatio) || self.warmupSteps == 0'
                - fieldPath: .resumeFrom
                  message: must be pvc://CLAIM/PATH, s3://BUCKET/KEY or a path, and a PATH or KEY cannot contain '..'
                  rule: '!has(self.resumeFrom) || !self.resumeFrom.contains(''://'') || (self.resumeFrom.matches(''^(pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/]+)*/?)$'')
                    && !self.resumeFrom.matches(''/[.][.](/|$)''))'
                default: {}
                description: Batch size, length of the run, and optimizer.
              zero:
                properties:
                  stage:
                    default: 3
                    description: 'What is sharded over the ranks: 0 nothing, 1 optimizer state, 2 gradients too, 3 weights
                      too.'
                    maximum: 3
                    minimum: 0
                    type: integer
                  offloadOptimizer:
                    default: false
                    description: Keep the optimizer's state in host memory. Needs stage 1 or above.
                    type: boolean
                  offloadParameters:
                    default: false
                    description: Keep the weights in host memory. Needs stage 3.
                    type: boolean
                  overrides:
                    default: {}
                    description: Merged into the DeepSpeed configuration. A key that another field sets is refused.
                    properties:
                      train_batch_size:
                        type: integer
                        x-kubernetes-validations:
                        - message: is set by training.globalBatchSize and training.microBatchTokens
                          rule: 'false'
                      train_micro_batch_size_per_gpu:
                        type: integer
                        x-kubernetes-validations:
                        - message: is set by training.globalBatchSize and training.microBatchTokens
                          rule: 'false'
                      gradient_accumulation_steps:
                        type: integer
                        x-kubernetes-validations:
                        - message: is set by training.globalBatchSize and training.microBatchTokens
                          rule: 'false'
                      managed_gradient_accumulation:
                        type: boolean
                        x-kubernetes-validations:
                        - message: is set by training.globalBatchSize and training.microBatchTokens
                          rule: 'false'
                      gradient_allreduce_op:
                        type: string
                        x-kubernetes-validations:
                        - message: is fixed, because the loss is a mean over the pairs of a step
                          rule: 'false'
                      gradient_clipping:
                        type: number
                        x-kubernetes-validations:
                        - message: is set by training.maxGradNorm
                          rule: 'false'
                      optimizer:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - message: is set by training.optimizer
                          rule: 'false'
                      scheduler:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - message: is set by training.schedule
                          rule: 'false'
                      bf16:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - message: is set by training.precision
                          rule: 'false'
                      bfloat16:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - message: is set by training.precision
                          rule: 'false'
                      fp16:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - message: is set by training.precision
                          rule: 'false'
                      torch_autocast:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - message: is set by training.precision
                          rule: 'false'
                      activation_checkpointing:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        x-kubernetes-validations:
                        - message: is set by training.gradientCheckpointing
                          rule: 'false'
                      zero_optimization:
                        properties:
                          stage:
                            type: integer
                            x-kubernetes-validations:
                            - message: is set by zero.stage
                              rule: 'false'
                          offload_optimizer:
                            properties:
                              device:
                                type: string
                                x-kubernetes-validations:
                                - message: is set by zero.offloadOptimizer
                                  rule: 'false'
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                          offload_param:
                            properties:
                              device:
                                type: string
                                x-kubernetes-validations:
                                - message: is set by zero.offloadParameters
                                  rule: 'false'
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                type: object
                x-kubernetes-validations:
                - fieldPath: .offloadOptimizer
                  message: needs stage 1 or above
                  rule: '!has(self.offloadOptimizer) || !self.offloadOptimizer || self.stage >= 1'
                - fieldPath: .offloadParameters
                  message: needs stage 3
                  rule: '!has(self.offloadParameters) || !self.offloadParameters || self.stage == 3'
                default: {}
                description: How DeepSpeed shards the model.
              workers:
                properties:
                  replicas:
                    default: 1
                    description: The number of pods.
                    maximum: 4096
                    minimum: 1
                    type: integer
                  gpusPerReplica:
                    description: GPUs in each pod. 0 trains on CPUs.
                    maximum: 256
                    minimum: 0
                    type: integer
                  gpuResource:
                    default: nvidia.com/gpu
                    description: The resource name under which the cluster offers GPUs.
                    maxLength: 253
                    minLength: 1
                    type: string
                  processesPerReplica:
                    maximum: 256
                    minimum: 1
                    type: integer
                    description: 'Ranks in each pod. Default: gpusPerReplica, or 1 on CPUs.'
                  image:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'The trainer image. Default: the chart''s trainer.image.'
                  resources:
                    properties:
                      requests:
                        additionalProperties:
                          pattern: ^[+]?([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                        type: object
                        description: What each pod is guaranteed. The requested cores are divided among its ranks, as threads.
                      limits:
                        additionalProperties:
                          pattern: ^[+]?([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                        type: object
                        description: What each pod may use at most.
                    type: object
                    description: CPU, memory and other resources of each pod. GPUs come from gpusPerReplica.
                  env:
                    items:
                      properties:
                        name:
                          description: The variable's name.
                          maxLength: 253
                          pattern: ^[-._a-zA-Z][-._a-zA-Z0-9]*$
                          type: string
                        value:
                          maxLength: 65536
                          type: string
                          description: 'Its value, taken literally: $(NAME) is not expanded.'
                        valueFrom:
                          properties:
                            secretKeyRef:
                              properties:
                                name:
                                  description: The object's name, in the job's namespace.
                                  maxLength: 253
                                  minLength: 1
                                  type: string
                                optional:
                                  type: boolean
                                  description: Start the pod even if it is missing.
                                key:
                                  description: The key to read.
                                  maxLength: 253
                                  minLength: 1
                                  type: string
                              required:
                              - name
                              - key
                              type: object
                              description: A key of a Secret.
                            configMapKeyRef:
                              properties:
                                name:
                                  description: The object's name, in the job's namespace.
                                  maxLength: 253
                                  minLength: 1
                                  type: string
                                optional:
                                  type: boolean
                                  description: Start the pod even if it is missing.
                                key:
                                  description: The key to read.
                                  maxLength: 253
                                  minLength: 1
                                  type: string
                              required:
                              - name
                              - key
                              type: object
                              description: A key of a ConfigMap.
                            fieldRef:
                              properties:
                                fieldPath:
                                  description: A field of the pod, such as spec.nodeName.
                                  maxLength: 253
                                  minLength: 1
                                  type: string
                              required:
                              - fieldPath
                              type: object
                              description: A field of the pod.
                          type: object
                          description: Where to read its value.
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .valueFrom
                        message: cannot be set together with value
                        rule: '!(has(self.value) && has(self.valueFrom))'
                    maxItems: 256
                    type: array
                    description: Environment variables. They win over those that dpojob sets.
                  envFrom:
                    items:
                      properties:
                        secretRef:
                          properties:
                            name:
                              description: The object's name, in the job's namespace.
                              maxLength: 253
                              minLength: 1
                              type: string
                            optional:
                              type: boolean
                              description: Start the pod even if it is missing.
                          required:
                          - name
                          type: object
                          description: A Secret whose keys become variables.
                        configMapRef:
                          properties:
                            name:
                              description: The object's name, in the job's namespace.
                              maxLength: 253
                              minLength: 1
                              type: string
                            optional:
                              type: boolean
                              description: Start the pod even if it is missing.
                          required:
                          - name
                          type: object
                          description: A ConfigMap whose keys become variables.
                        prefix:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: Text to put before each name.
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .secretRef
                        message: set exactly one of secretRef and configMapRef
                        rule: has(self.secretRef) != has(self.configMapRef)
                    maxItems: 64
                    type: array
                    description: Secrets and ConfigMaps to read variables from.
                  serviceAccountName:
                    maxLength: 253
                    minLength: 1
                    type: string
                    description: 'An existing ServiceAccount, for cloud identity; the job''s Role is bound to it. Default:
                      one made for the job.'
                  scratch:
                    properties:
                      persistentVolumeClaim:
                        properties:
                          claimName:
                            description: The claim's name, in the job's namespace.
                            maxLength: 253
                            minLength: 1
                            type: string
                        required:
                        - claimName
                        type: object
                        description: A claim that all the pods can mount. It keeps downloads across attempts and jobs.
                      nfs:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: An NFS share, as in a pod's volumes. It keeps downloads across attempts and jobs.
                      hostPath:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: A folder on each node, as in a pod's volumes, that user 10001 can write. It keeps downloads
                          for that node.
                      ephemeral:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: A claim for each pod, as in a pod's volumes. It gives room, and keeps nothing.
                      emptyDir:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: A folder for each pod, as in a pod's volumes. It keeps nothing.
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .persistentVolumeClaim
                      message: set exactly one of persistentVolumeClaim, nfs, hostPath, ephemeral, emptyDir
                      rule: '[has(self.persistentVolumeClaim), has(self.nfs), has(self.hostPath), has(self.ephemeral), has(self.emptyDir)].exists_one(it,
                        it)'
                    description: 'A volume for downloads and caches, which pods and jobs may share. Default: the pod''s home,
                      on the node''s disk.'
                  podTemplate:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    description: A pod template, with metadata and spec, to merge over the rendered one. The container's name
                      is trainer.
                required:
                - gpusPerReplica
                type: object
                x-kubernetes-validations:
                - fieldPath: .processesPerReplica
                  message: cannot exceed gpusPerReplica, because each rank needs a GPU of its own
                  rule: '!has(self.processesPerReplica) || self.gpusPerReplica == 0 || self.processesPerReplica <= self.gpusPerReplica'
                description: The pods that train.
              timeouts:
                properties:
                  startupSeconds:
                    default: 1800
                    description: How long an attempt may take from admission until every rank has joined.
                    maximum: 604800
                    minimum: 1
                    type: integer
                  stallSeconds:
                    default: 300
                    description: 'How long the ranks may go without progress: a micro-batch, a row, a tensor or a chunk of
                      a file.'
                    maximum: 604800
                    minimum: 1
                    type: integer
                  shutdownSeconds:
                    default: 120
                    description: How long the ranks have after SIGTERM to finish their step and checkpoint. If it runs out,
                      the last checkpoint stands.
                    maximum: 604800
                    minimum: 1
                    type: integer
                type: object
                default: {}
                description: How long the job waits.
              checkpoint:
                properties:
                  everySeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'Checkpoint at the first step that ends this long after the last checkpoint. Default: 900,
                      unless everySteps is set.'
                  everySteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Checkpoint at each step that is a multiple of this.
                  keep:
                    default: 2
                    description: How many checkpoints stay. An old one goes only once a newer one is complete.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                type: object
                default: {}
                description: How often progress is saved. The last step, and a step after SIGTERM, always are.
              output:
                properties:
                  destination:
                    description: 'The folder for the model, the adapter, checkpoints, metrics and the last status: pvc://CLAIM/PATH,
                      s3://BUCKET/KEY or a path.'
                    maxLength: 1024
                    minLength: 1
                    type: string
                  mergeAdapter:
                    type: boolean
                    description: 'With lora, write the merged model as well as the adapter. Default: true.'
                  dtype:
                    default: auto
                    description: 'The type of the exported weights. auto is the training precision. Choose the type that the
                      model will be served in: a server that narrows the weights as it loads them can round a small update
                      away.'
                    enum:
                    - auto
                    - bf16
                    - fp16
                    - fp32
                    type: string
                required:
                - destination
                type: object
                x-kubernetes-validations:
                - fieldPath: .destination
                  message: must be pvc://CLAIM/PATH, s3://BUCKET/KEY or a path, and a PATH or KEY cannot contain '..'
                  rule: '!has(self.destination) || !self.destination.contains(''://'') || (self.destination.matches(''^(pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/]+)*/?)$'')
                    && !self.destination.matches(''/[.][.](/|$)''))'
                description: Where the results go.
              runPolicy:
                properties:
                  suspend:
                    default: false
                    description: Checkpoint, and let the pods go until this is false again.
                    type: boolean
                  maxRestarts:
                    default: 3
                    description: How often the job starts again after a failure. Preemption and suspension do not count.
                    maximum: 10000
                    minimum: 0
                    type: integer
                  activeDeadlineSeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Fail once the attempts have taken this long in all. Time spent queued or suspended does not
                      count.
                  ttlSecondsAfterFinished:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: Delete the DPOJob this long after it has succeeded or failed. The destination stays.
                type: object
                default: {}
                description: Suspension, restarts and deadlines. These can change at any time.
            required:
            - model
            - data
            - workers
            - output
            type: object
            x-kubernetes-validations:
            - fieldPath: .lisa
              message: cannot be set together with lora
              rule: '!(has(self.lora) && has(self.lisa))'
            - fieldPath: .reference.sync
              message: cannot average an adapter into another model. Remove lora, reference.source or reference.sync
              rule: '!(has(self.lora) && has(self.reference) && has(self.reference.source) && has(self.reference.sync))'
            - fieldPath: .output.mergeAdapter
              message: applies only with lora
              rule: has(self.lora) || !has(self.output.mergeAdapter)
            - fieldPath: .online.maxNewTokens
              message: must be less than data.maxLength, to leave room for the prompt
              rule: '!has(self.online) || self.online.maxNewTokens < self.data.maxLength'
            - fieldPath: .online.gatherWeights
              message: applies only with zero.stage 3
              rule: '!has(self.online) || !has(self.online.gatherWeights) || self.zero.stage == 3'
            - fieldPath: .training.evalEverySteps
              message: needs data.eval or data.evalFraction
              rule: '!has(self.training.evalEverySteps) || has(self.data.eval) || has(self.data.evalFraction)'
            - rule: has(self.model) == has(oldSelf.model) && (!has(self.model) || self.model == oldSelf.model)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .model
            - rule: has(self.reference) == has(oldSelf.reference) && (!has(self.reference) || self.reference == oldSelf.reference)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .reference
            - rule: has(self.data.train) == has(oldSelf.data.train) && (!has(self.data.train) || self.data.train == oldSelf.data.train)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .data.train
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.data.eval) == has(oldSelf.data.eval)
                && (!has(self.data.eval) || self.data.eval == oldSelf.data.eval))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .data.eval
            - rule: has(self.data.evalFraction) == has(oldSelf.data.evalFraction) && (!has(self.data.evalFraction) || self.data.evalFraction
                == oldSelf.data.evalFraction)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .data.evalFraction
            - rule: has(self.data.columns) == has(oldSelf.data.columns) && (!has(self.data.columns) || self.data.columns ==
                oldSelf.data.columns)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .data.columns
            - rule: has(self.data.filters) == has(oldSelf.data.filters) && (!has(self.data.filters) || self.data.filters ==
                oldSelf.data.filters)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .data.filters
            - rule: has(self.data.maxSamples) == has(oldSelf.data.maxSamples) && (!has(self.data.maxSamples) || self.data.maxSamples
                == oldSelf.data.maxSamples)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .data.maxSamples
            - rule: has(self.data.applyChatTemplate) == has(oldSelf.data.applyChatTemplate) && (!has(self.data.applyChatTemplate)
                || self.data.applyChatTemplate == oldSelf.data.applyChatTemplate)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .data.applyChatTemplate
            - rule: has(self.data.maxLength) == has(oldSelf.data.maxLength) && (!has(self.data.maxLength) || self.data.maxLength
                == oldSelf.data.maxLength)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .data.maxLength
            - rule: has(self.data.maxPromptLength) == has(oldSelf.data.maxPromptLength) && (!has(self.data.maxPromptLength)
                || self.data.maxPromptLength == oldSelf.data.maxPromptLength)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .data.maxPromptLength
            - rule: has(self.loss) == has(oldSelf.loss) && (!has(self.loss) || self.loss == oldSelf.loss)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .loss
            - rule: has(self.lora) == has(oldSelf.lora) && (!has(self.lora) || self.lora == oldSelf.lora)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .lora
            - rule: has(self.lisa) == has(oldSelf.lisa) && (!has(self.lisa) || self.lisa == oldSelf.lisa)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .lisa
            - rule: '!has(self.online) || !has(oldSelf.online) || (has(self.online.judge) == has(oldSelf.online.judge) &&
                (!has(self.online.judge) || self.online.judge == oldSelf.online.judge))'
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .online.judge
            - rule: '!has(self.online) || !has(oldSelf.online) || (has(self.online.maxNewTokens) == has(oldSelf.online.maxNewTokens)
                && (!has(self.online.maxNewTokens) || self.online.maxNewTokens == oldSelf.online.maxNewTokens))'
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .online.maxNewTokens
            - rule: '!has(self.online) || !has(oldSelf.online) || (has(self.online.temperature) == has(oldSelf.online.temperature)
                && (!has(self.online.temperature) || self.online.temperature == oldSelf.online.temperature))'
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .online.temperature
            - rule: '!has(self.online) || !has(oldSelf.online) || (oldSelf.runPolicy.suspend || self.runPolicy.suspend ||
                (has(self.online.gatherWeights) == has(oldSelf.online.gatherWeights) && (!has(self.online.gatherWeights) ||
                self.online.gatherWeights == oldSelf.online.gatherWeights)))'
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .online.gatherWeights
            - rule: has(self.online) == has(oldSelf.online)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .online
            - rule: has(self.training.globalBatchSize) == has(oldSelf.training.globalBatchSize) && (!has(self.training.globalBatchSize)
                || self.training.globalBatchSize == oldSelf.training.globalBatchSize)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .training.globalBatchSize
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.training.microBatchTokens) == has(oldSelf.training.microBatchTokens)
                && (!has(self.training.microBatchTokens) || self.training.microBatchTokens == oldSelf.training.microBatchTokens))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .training.microBatchTokens
            - rule: has(self.training.epochs) == has(oldSelf.training.epochs) && (!has(self.training.epochs) || self.training.epochs
                == oldSelf.training.epochs)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .training.epochs
            - rule: has(self.training.maxSteps) == has(oldSelf.training.maxSteps) && (!has(self.training.maxSteps) || self.training.maxSteps
                == oldSelf.training.maxSteps)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .training.maxSteps
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.training.evalEverySteps) == has(oldSelf.training.evalEverySteps)
                && (!has(self.training.evalEverySteps) || self.training.evalEverySteps == oldSelf.training.evalEverySteps))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .training.evalEverySteps
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.training.packing) == has(oldSelf.training.packing)
                && (!has(self.training.packing) || self.training.packing == oldSelf.training.packing))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .training.packing
            - rule: has(self.training.learningRate) == has(oldSelf.training.learningRate) && (!has(self.training.learningRate)
                || self.training.learningRate == oldSelf.training.learningRate)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .training.learningRate
            - rule: has(self.training.optimizer) == has(oldSelf.training.optimizer) && (!has(self.training.optimizer) || self.training.optimizer
                == oldSelf.training.optimizer)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .training.optimizer
            - rule: has(self.training.schedule) == has(oldSelf.training.schedule) && (!has(self.training.schedule) || self.training.schedule
                == oldSelf.training.schedule)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .training.schedule
            - rule: has(self.training.warmupSteps) == has(oldSelf.training.warmupSteps) && (!has(self.training.warmupSteps)
                || self.training.warmupSteps == oldSelf.training.warmupSteps)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .training.warmupSteps
            - rule: has(self.training.warmupRatio) == has(oldSelf.training.warmupRatio) && (!has(self.training.warmupRatio)
                || self.training.warmupRatio == oldSelf.training.warmupRatio)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .training.warmupRatio
            - rule: has(self.training.weightDecay) == has(oldSelf.training.weightDecay) && (!has(self.training.weightDecay)
                || self.training.weightDecay == oldSelf.training.weightDecay)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .training.weightDecay
            - rule: has(self.training.maxGradNorm) == has(oldSelf.training.maxGradNorm) && (!has(self.training.maxGradNorm)
                || self.training.maxGradNorm == oldSelf.training.maxGradNorm)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .training.maxGradNorm
            - rule: has(self.training.precision) == has(oldSelf.training.precision) && (!has(self.training.precision) || self.training.precision
                == oldSelf.training.precision)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .training.precision
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.training.gradientCheckpointing) == has(oldSelf.training.gradientCheckpointing)
                && (!has(self.training.gradientCheckpointing) || self.training.gradientCheckpointing == oldSelf.training.gradientCheckpointing))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .training.gradientCheckpointing
            - rule: has(self.training.seed) == has(oldSelf.training.seed) && (!has(self.training.seed) || self.training.seed
                == oldSelf.training.seed)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .training.seed
            - rule: has(self.training.resumeFrom) == has(oldSelf.training.resumeFrom) && (!has(self.training.resumeFrom) ||
                self.training.resumeFrom == oldSelf.training.resumeFrom)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .training.resumeFrom
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.training.reportTo) == has(oldSelf.training.reportTo)
                && (!has(self.training.reportTo) || self.training.reportTo == oldSelf.training.reportTo))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .training.reportTo
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.zero) == has(oldSelf.zero) && (!has(self.zero)
                || self.zero == oldSelf.zero))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .zero
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.workers) == has(oldSelf.workers) && (!has(self.workers)
                || self.workers == oldSelf.workers))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .workers
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.timeouts) == has(oldSelf.timeouts) &&
                (!has(self.timeouts) || self.timeouts == oldSelf.timeouts))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .timeouts
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.checkpoint) == has(oldSelf.checkpoint)
                && (!has(self.checkpoint) || self.checkpoint == oldSelf.checkpoint))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .checkpoint
            - rule: has(self.output.destination) == has(oldSelf.output.destination) && (!has(self.output.destination) || self.output.destination
                == oldSelf.output.destination)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .output.destination
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.output.mergeAdapter) == has(oldSelf.output.mergeAdapter)
                && (!has(self.output.mergeAdapter) || self.output.mergeAdapter == oldSelf.output.mergeAdapter))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .output.mergeAdapter
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.output.dtype) == has(oldSelf.output.dtype)
                && (!has(self.output.dtype) || self.output.dtype == oldSelf.output.dtype))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .output.dtype
            description: What to train, and on what.
          status:
            properties:
              phase:
                enum:
                - Pending
                - Queued
                - Starting
                - Running
                - Restarting
                - Suspended
                - Succeeded
                - Failed
                type: string
                description: Where the job is. Succeeded and Failed are final.
              message:
                type: string
                description: What the job is doing or waiting for.
              conditions:
                items:
                  properties:
                    type:
                      description: Running, Suspended, Succeeded, Failed or Finished.
                      type: string
                    status:
                      description: Whether it holds.
                      enum:
                      - 'True'
                      - 'False'
                      - Unknown
                      type: string
                    reason:
                      description: A fixed word for why.
                      type: string
                    message:
                      description: Why, in a sentence.
                      type: string
                    lastTransitionTime:
                      description: When status last changed.
                      format: date-time
                      type: string
                    observedGeneration:
                      type: integer
                      description: The generation that it describes.
                  required:
                  - type
                  - status
                  - reason
                  - message
                  - lastTransitionTime
                  type: object
                type: array
                x-kubernetes-list-map-keys:
                - type
                x-kubernetes-list-type: map
                description: Standard conditions, for kubectl wait.
              restarts:
                type: integer
                description: Restarts used, of runPolicy.maxRestarts.
              observedGeneration:
                type: integer
                description: The generation that this status describes.
              startTime:
                format: date-time
                type: string
                description: When the job was admitted.
              completionTime:
                format: date-time
                type: string
                description: When it succeeded or failed.
              resolved:
                properties:
                  image:
                    type: string
                    description: The trainer image.
                  processesPerReplica:
                    description: Ranks in each pod.
                    type: integer
                  learningRate:
                    description: The peak learning rate.
                    type: number
                  epochs:
                    type: integer
                    description: Passes over the data, unless maxSteps is set.
                  microBatchTokens:
                    description: 'The token budget of one forward pass. It is halved each time that the job runs out of memory.
                      Where the spec sets none the trainer chooses its own, and keeps to this once it has been halved: see
                      training.microBatchTokens.'
                    type: integer
                  gradientCheckpointing:
                    description: 'Whether activations are recomputed if memory cannot be estimated. Where the spec does not
                      say, the trainer makes its own choice: see training.gradientCheckpointing.'
                    type: boolean
                  checkpointEverySeconds:
                    type: integer
                    description: The time between checkpoints.
                  lora:
                    properties:
                      rank:
                        description: 'The rank of each adapter. Default: 16.'
                        maximum: 65536
                        minimum: 1
                        type: integer
                      alpha:
                        description: 'The adapter''s output is scaled by alpha / rank. Default: 32.'
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      dropout:
                        description: 'Dropout on the adapter''s input. Default: 0.'
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        maximum: 1
                      targetModules:
                        description: 'Names of the modules to adapt, such as q_proj. all-linear means every linear layer but
                          the output head. Default: [all-linear].'
                        items:
                          maxLength: 253
                          minLength: 1
                          type: string
                        maxItems: 256
                        minItems: 1
                        type: array
                      modulesToSave:
                        description: 'Names of modules to train whole and save with the adapter, such as embed_tokens. Tied
                          ones stay tied. Default: [].'
                        items:
                          maxLength: 253
                          minLength: 1
                          type: string
                        maxItems: 256
                        type: array
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .targetModules
                      message: all-linear must be the only entry
                      rule: '!has(self.targetModules) || size(self.targetModules) == 1 || !(''all-linear'' in self.targetModules)'
                    description: The settings of a new adapter. One from model.adapter has its own.
                  mergeAdapter:
                    type: boolean
                    description: With lora, whether the merged model is written.
                required:
                - processesPerReplica
                - learningRate
                - microBatchTokens
                - gradientCheckpointing
                type: object
                description: The values chosen for the defaults that depend on other fields.
              lastFailure:
                properties:
                  reason:
                    description: A fixed word for the kind of failure, such as BadData.
                    type: string
                  message:
                    description: What happened, and what to do about it.
                    type: string
                  rank:
                    type: integer
                    description: The rank that failed first, or that is behind.
                  pod:
                    type: string
                    description: The pod that failed first.
                  tokens:
                    type: integer
                    description: 'For OutOfMemory: the tokens in the largest micro-batch, or 0 where another attempt would
                      need as much.'
                required:
                - reason
                - message
                type: object
                description: Why the job failed, or why it last started again.
              training:
                properties:
                  attempt:
                    type: integer
                    description: The attempt that wrote this, from 1.
                  activity:
                    enum:
                    - Loading
                    - Rehearsing
                    - Training
                    - Evaluating
                    - Checkpointing
                    - Exporting
                    - Done
                    type: string
                    description: What the trainer is doing.
                  step:
                    type: integer
                    description: Steps finished.
                  totalSteps:
                    type: integer
                    description: Steps in the whole run.
                  microBatchTokens:
                    type: integer
                    description: The token budget of one forward pass that this attempt uses.
                  gradientCheckpointing:
                    type: boolean
                    description: Whether this attempt recomputes activations.
                  etaSeconds:
                    type: integer
                    description: Time left until the last step.
                  heartbeatTime:
                    format: date-time
                    type: string
                    description: When rank 0 last made progress.
                  metrics:
                    properties:
                      loss:
                        type: number
                        description: The mean loss of a pair.
                      rewardAccuracy:
                        type: number
                        description: The share of pairs whose chosen answer has the higher reward. Before training every pair
                          ties, so it is 0.
                      rewardMargin:
                        type: number
                        description: The mean of the chosen answer's reward less the rejected one's.
                      likelihoodAccuracy:
                        type: number
                        description: The share of pairs whose chosen answer has the higher mean log-probability per token.
                      score:
                        type: number
                        description: 'Online: the judge''s mean score of an answer. An http judge gives none.'
                      winRate:
                        type: number
                        description: 'Online, in an evaluation: the share of answers that beat the starting model''s. A tie
                          counts half.'
                      kl:
                        type: number
                        description: 'Online: an answer''s log-probability less the reference''s, as a mean over the answers.'
                      tieRate:
                        type: number
                        description: 'Online: the share of prompts whose two answers tied.'
                      failureRate:
                        type: number
                        description: 'Online: the share of prompts that the judge failed on.'
                      answerLength:
                        type: number
                        description: 'Online: the mean number of tokens in an answer.'
                      endRate:
                        type: number
                        description: 'Online: the share of answers that end within maxNewTokens.'
                      gradNorm:
                        type: number
                        description: The gradient's norm before clipping.
                      learningRate:
                        type: number
                        description: The rate that the step used.
                      tokensPerSecond:
                        type: number
                        description: Tokens of prompts and answers, over all ranks, with each prompt counted once.
                    type: object
                    description: Metrics of the last step.
                  evalMetrics:
                    properties:
                      loss:
                        type: number
                        description: The mean loss of a pair.
                      rewardAccuracy:
                        type: number
                        description: The share of pairs whose chosen answer has the higher reward. Before training every pair
                          ties, so it is 0.
                      rewardMargin:
                        type: number
                        description: The mean of the chosen answer's reward less the rejected one's.
                      likelihoodAccuracy:
                        type: number
                        description: The share of pairs whose chosen answer has the higher mean log-probability per token.
                      score:
                        type: number
                        description: 'Online: the judge''s mean score of an answer. An http judge gives none.'
                      winRate:
                        type: number
                        description: 'Online, in an evaluation: the share of answers that beat the starting model''s. A tie
                          counts half.'
                      kl:
                        type: number
                        description: 'Online: an answer''s log-probability less the reference''s, as a mean over the answers.'
                      tieRate:
                        type: number
                        description: 'Online: the share of prompts whose two answers tied.'
                      failureRate:
                        type: number
                        description: 'Online: the share of prompts that the judge failed on.'
                      answerLength:
                        type: number
                        description: 'Online: the mean number of tokens in an answer.'
                      endRate:
                        type: number
                        description: 'Online: the share of answers that end within maxNewTokens.'
                    type: object
                    description: Metrics of the last evaluation.
                  curve:
                    items:
                      properties:
                        step:
                          description: The last of the steps since the point before.
                          type: integer
                        loss:
                          type: number
                          description: Their mean loss.
                        rewardAccuracy:
                          type: number
                          description: Their mean reward accuracy.
                      required:
                      - step
                      type: object
                    maxItems: 48
                    type: array
                    description: All steps so far, thinned to a few points.
                  data:
                    properties:
                      rows:
                        description: Rows read, from both files.
                        type: integer
                      train:
                        description: Pairs to train on.
                        type: integer
                      eval:
                        description: Held-out pairs.
                        type: integer
                      truncated:
                        description: Pairs that were kept, but shortened.
                        type: integer
                      dropped:
                        additionalProperties:
                          type: integer
                        description: Rows left out, by reason.
                        type: object
                    required:
                    - rows
                    - train
                    - eval
                    - truncated
                    - dropped
                    type: object
                    description: What became of the rows.
                  judgements:
                    properties:
                      decided:
                        description: Prompts that gave a pair to train on.
                        type: integer
                      tied:
                        description: Prompts whose two answers tied.
                        type: integer
                      failed:
                        description: Prompts that the judge failed on.
                        type: integer
                    required:
                    - decided
                    - tied
                    - failed
                    type: object
                    description: 'Online: what became of the prompts of all steps so far.'
                  checkpoint:
                    type: string
                    description: Where the newest complete checkpoint is.
                  model:
                    type: string
                    description: Where the exported model is; with mergeAdapter off, the adapter.
                  warnings:
                    items:
                      type: string
                    type: array
                    description: What did not stop the job and may spoil its result, each with a remedy.
                type: object
                description: Progress and metrics, written by the trainer.
            type: object
            description: How far the job has come.
        x-kubernetes-validations:
        - fieldPath: .metadata.name
          message: must be at most 52 characters, to fit in the pods' host names
          rule: size(self.metadata.name) <= 52
        - fieldPath: .metadata.name
          message: must be lower-case letters, digits and '-', starting with a letter, because it becomes a host name
          rule: self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
