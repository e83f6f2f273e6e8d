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
    - name: Objective
      type: string
      jsonPath: .status.training.objective
      priority: 0
    - name: Age
      type: date
      jsonPath: .metadata.creationTimestamp
      priority: 0
    - name: Total
      type: integer
      jsonPath: .status.training.totalSteps
      priority: 1
    - name: Perplexity
      type: number
      jsonPath: .status.training.metrics.perplexity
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
        description: Tunes a language model with DPO, SFT, KTO, SimPO or ORPO, on DeepSpeed ZeRO.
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
            description: What to train, and on what.
            properties:
              model:
                description: The model to fine-tune.
                properties:
                  source:
                    description: The model's id on the Hugging Face Hub (OWNER/NAME or hf://OWNER/NAME), or its folder (pvc://CLAIM/PATH,
                      s3://BUCKET/KEY or a path).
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
                    description: A LoRA adapter to start from, as a Hub id or a folder. If lora is set, this adapter is trained
                      further, and keeps its own rank and target modules. If not, it is merged into the model before training.
                  quantization:
                    type: string
                    description: Hold the frozen linear layers and experts in 4 bits (QLoRA), in about a quarter of the memory.
                      They are quantized as they load, and so are those of reference.source. Needs lora.
                    enum:
                    - nf4
                  chatTemplate:
                    maxLength: 131072
                    minLength: 1
                    type: string
                    description: A Jinja chat template to use in place of the tokenizer's. It is saved with the export.
                  chatTemplateFrom:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: A model (a Hub id or a folder) or a .jinja file whose chat template to use, for a base model
                      that has none. The control tokens that the template needs are added to the model, and the export stops
                      where the template ends a turn.
                  trustRemoteCode:
                    default: false
                    description: Allow the Python code that comes with the model to run, like trust_remote_code in transformers.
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
                - fieldPath: .chatTemplateFrom
                  message: must be pvc://CLAIM/PATH, s3://BUCKET/KEY, hf://OWNER/NAME or a path, and a PATH or KEY cannot
                    contain '..'
                  rule: '!has(self.chatTemplateFrom) || !self.chatTemplateFrom.contains(''://'') || (self.chatTemplateFrom.matches(''^(pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/]+)*/?|hf://[A-Za-z0-9][-A-Za-z0-9_.]*/[A-Za-z0-9][-A-Za-z0-9_.]*)$'')
                    && !self.chatTemplateFrom.matches(''/[.][.](/|$)''))'
                - fieldPath: .chatTemplateFrom
                  message: cannot be set together with chatTemplate
                  rule: '!(has(self.chatTemplate) && has(self.chatTemplateFrom))'
                - fieldPath: .revision
                  message: applies only to a model on the Hub
                  rule: '!has(self.revision) || !self.source.matches(''^(pvc://|s3://|/)'')'
              reference:
                description: 'The reference model, which DPO compares the trained model''s log-probabilities with. Default:
                  the starting model, including model.adapter.'
                properties:
                  source:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'Another model to use as the reference, as a Hub id or a folder. Every token of the data
                      must have the same id in both. Default: the starting model.'
                  sync:
                    description: Periodically move the reference's weights towards those of the policy, which is the model
                      being trained (TR-DPO). Write {} for the defaults.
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
                type: object
                x-kubernetes-validations:
                - fieldPath: .source
                  message: must be pvc://CLAIM/PATH, s3://BUCKET/KEY, hf://OWNER/NAME or a path, and a PATH or KEY cannot
                    contain '..'
                  rule: '!has(self.source) || !self.source.contains(''://'') || (self.source.matches(''^(pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/]+)*/?|hf://[A-Za-z0-9][-A-Za-z0-9_.]*/[A-Za-z0-9][-A-Za-z0-9_.]*)$'')
                    && !self.source.matches(''/[.][.](/|$)''))'
              data:
                description: The preference pairs; for sft and kto, single answers; with online, the prompts.
                properties:
                  train:
                    description: The data to train on.
                    properties:
                      source:
                        description: 'Where the rows are: pvc://CLAIM/PATH, s3://BUCKET/KEY, a path, or hf://OWNER/NAME for
                          a dataset on the Hugging Face Hub. It can be a JSON, JSON Lines, Parquet, CSV or TSV file, a folder
                          or a glob of such files, or a folder written by the datasets library''s save_to_disk.'
                        maxLength: 1024
                        minLength: 1
                        type: string
                      split:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: 'The split to read from a Hub dataset or a folder. Default: the only split, if there
                          is just one. Otherwise train for data.train, and validation or test for data.eval.'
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
                  mix:
                    items:
                      description: One of several sources to train on.
                      properties:
                        source:
                          description: 'Where the rows are: pvc://CLAIM/PATH, s3://BUCKET/KEY, a path, or hf://OWNER/NAME
                            for a dataset on the Hugging Face Hub. It can be a JSON, JSON Lines, Parquet, CSV or TSV file,
                            a folder or a glob of such files, or a folder written by the datasets library''s save_to_disk.'
                          maxLength: 1024
                          minLength: 1
                          type: string
                        split:
                          maxLength: 253
                          minLength: 1
                          type: string
                          description: 'The split to read from a Hub dataset or a folder. Default: the only split, if there
                            is just one. Otherwise train for data.train, and validation or test for data.eval.'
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
                        weight:
                          exclusiveMinimum: true
                          maximum: 1000
                          type: number
                          description: 'How many times an epoch takes each of its rows. With 0.5, each epoch takes half of
                            them, and the next one the other half. Default: 1.'
                          minimum: 0
                        columns:
                          description: The columns to read, in place of data.columns.
                          properties:
                            prompt:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: The column with the prompt, as text or as chat messages. In any of these column
                                names, a dot selects a key of a nested object, as in meta.question.
                            input:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: A column whose text is appended to the prompt after a blank line, like Alpaca's
                                input.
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
                            completion:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: 'For sft and kto: the column with the row''s one answer, as text or as chat messages.'
                            answers:
                              items:
                                maxLength: 253
                                minLength: 1
                                type: string
                              maxItems: 2
                              minItems: 2
                              type: array
                              description: Two columns with answers in no order of preference, in place of chosen and rejected.
                                The label column says which is better.
                            label:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: The column that says which of the two answers is better, or for kto whether the
                                answer is good.
                            labelValues:
                              items:
                                maxLength: 253
                                minLength: 1
                                type: string
                              maxItems: 2
                              minItems: 2
                              type: array
                              description: 'Two values of the label column: the one that means the first answer is better,
                                and the one that means the second is. Two numbers are the ends of a scale, whose middle is
                                a tie. Default: the endings of the answers'' column names, such as a and b for response_a
                                and response_b. For kto: the value of a good answer, and that of a bad one.'
                            weight:
                              maxLength: 253
                              minLength: 1
                              type: string
                              description: 'The column with each row''s weight in the loss. A row of weight 2 counts as two
                                such rows in the same step, and one of weight 0 is left out. Default: every row has weight
                                1.'
                          type: object
                          x-kubernetes-validations:
                          - fieldPath: .answers
                            message: neither it, label nor labelValues can be set together with chosen or rejected
                            rule: '!(has(self.chosen) || has(self.rejected)) || !(has(self.answers) || has(self.label) ||
                              has(self.labelValues))'
                          - fieldPath: .completion
                            message: cannot be set together with chosen, rejected or answers
                            rule: '!has(self.completion) || !(has(self.chosen) || has(self.rejected) || has(self.answers))'
                          - fieldPath: .rejected
                            message: must differ from chosen
                            rule: '!has(self.chosen) || !has(self.rejected) || self.chosen != self.rejected'
                          - fieldPath: .labelValues
                            message: must be two different values
                            rule: '!has(self.labelValues) || size(self.labelValues) != 2 || self.labelValues[0] != self.labelValues[1]'
                        filters:
                          items:
                            description: A test that a row must pass to be kept.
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
                          description: Keep only the rows that pass all of these tests, and those in data.filters.
                        maxSamples:
                          maximum: 2147483647
                          minimum: 1
                          type: integer
                          description: Use at most this many usable pairs, answers or prompts, from the start of this source.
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
                    maxItems: 32
                    minItems: 1
                    type: array
                    description: Several sources to train on, in place of train. Their rows are shuffled together, and each
                      has its own counts and, with evalFraction, its own evaluation.
                  eval:
                    description: The held-out data to evaluate on.
                    properties:
                      source:
                        description: 'Where the rows are: pvc://CLAIM/PATH, s3://BUCKET/KEY, a path, or hf://OWNER/NAME for
                          a dataset on the Hugging Face Hub. It can be a JSON, JSON Lines, Parquet, CSV or TSV file, a folder
                          or a glob of such files, or a folder written by the datasets library''s save_to_disk.'
                        maxLength: 1024
                        minLength: 1
                        type: string
                      split:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: 'The split to read from a Hub dataset or a folder. Default: the only split, if there
                          is just one. Otherwise train for data.train, and validation or test for data.eval.'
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
                  evalFraction:
                    exclusiveMaximum: true
                    exclusiveMinimum: true
                    type: number
                    description: The share of the training prompts to hold out for evaluation, in place of eval. All pairs
                      with the same prompt go to the same side. Which ones are held out does not depend on training.seed.
                    minimum: 0
                    maximum: 1
                  columns:
                    description: The columns to read. Needed only if their names are not those of a dataset format that dpojob
                      recognizes.
                    properties:
                      prompt:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The column with the prompt, as text or as chat messages. In any of these column names,
                          a dot selects a key of a nested object, as in meta.question.
                      input:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: A column whose text is appended to the prompt after a blank line, like Alpaca's input.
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
                      completion:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: 'For sft and kto: the column with the row''s one answer, as text or as chat messages.'
                      answers:
                        items:
                          maxLength: 253
                          minLength: 1
                          type: string
                        maxItems: 2
                        minItems: 2
                        type: array
                        description: Two columns with answers in no order of preference, in place of chosen and rejected.
                          The label column says which is better.
                      label:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: The column that says which of the two answers is better, or for kto whether the answer
                          is good.
                      labelValues:
                        items:
                          maxLength: 253
                          minLength: 1
                          type: string
                        maxItems: 2
                        minItems: 2
                        type: array
                        description: 'Two values of the label column: the one that means the first answer is better, and the
                          one that means the second is. Two numbers are the ends of a scale, whose middle is a tie. Default:
                          the endings of the answers'' column names, such as a and b for response_a and response_b. For kto:
                          the value of a good answer, and that of a bad one.'
                      weight:
                        maxLength: 253
                        minLength: 1
                        type: string
                        description: 'The column with each row''s weight in the loss. A row of weight 2 counts as two such
                          rows in the same step, and one of weight 0 is left out. Default: every row has weight 1.'
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .answers
                      message: neither it, label nor labelValues can be set together with chosen or rejected
                      rule: '!(has(self.chosen) || has(self.rejected)) || !(has(self.answers) || has(self.label) || has(self.labelValues))'
                    - fieldPath: .completion
                      message: cannot be set together with chosen, rejected or answers
                      rule: '!has(self.completion) || !(has(self.chosen) || has(self.rejected) || has(self.answers))'
                    - fieldPath: .rejected
                      message: must differ from chosen
                      rule: '!has(self.chosen) || !has(self.rejected) || self.chosen != self.rejected'
                    - fieldPath: .labelValues
                      message: must be two different values
                      rule: '!has(self.labelValues) || size(self.labelValues) != 2 || self.labelValues[0] != self.labelValues[1]'
                  filters:
                    items:
                      description: A test that a row must pass to be kept.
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
                    description: Keep only the rows that pass all of these tests.
                  pairing:
                    enum:
                    - bestWorst
                    - all
                    type: string
                    description: 'How a row''s scored or ranked answers become pairs: the best against the worst, or each
                      against every worse one. With all, the pairs of a row share a step, which computes each answer once.
                      So do consecutive rows of one prompt or conversation. Default: bestWorst.'
                  minScoreGap:
                    minimum: 0
                    type: number
                    description: 'Leave out pairs whose scores or ranks differ by no more than this. Default: 0, which leaves
                      out ties. The scores of rows that already say which answer is chosen count only if this or pairing is
                      set.'
                  maxSamples:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Use at most this many usable pairs, answers or prompts, from the start of train, before evalFraction.
                  applyChatTemplate:
                    type: boolean
                    description: 'Whether plain-text rows are put through the model''s chat template, as a user''s message
                      and the assistant''s answers. Default: true for rows with a prompt, if the model has a chat template.
                      Text that is already in the template''s form never goes through it again.'
                  chatTemplateKwargs:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    description: Variables for the chat template, such as enable_thinking. Serve the model with the same.
                      A row's own chat_template_kwargs come first.
                  maxLength:
                    maximum: 16777216
                    minimum: 2
                    type: integer
                    description: 'The most tokens in a prompt and its longer answer together. A longer pair loses its oldest
                      turns. If it is still too long, it is cut where this is set, and otherwise left out. Default: 8192,
                      or the model''s context if that is less.'
                  maxPromptLength:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The most tokens in a prompt. A longer prompt loses its oldest turns, and then the start of
                      its text.
                type: object
                x-kubernetes-validations:
                - fieldPath: .train
                  message: required, unless mix takes its place. Set exactly one of the two
                  rule: has(self.train) != has(self.mix)
                - fieldPath: .maxSamples
                  message: cannot be set together with mix. Give each of its sources its own
                  rule: '!(has(self.mix) && has(self.maxSamples))'
                - fieldPath: .columns
                  message: applies to no source, because each one in mix has its own. Move its fields there
                  rule: '!has(self.columns) || !has(self.mix) || has(self.eval) || self.mix.exists(file, !has(file.columns))'
                - fieldPath: .evalFraction
                  message: cannot be set together with eval
                  rule: '!(has(self.eval) && has(self.evalFraction))'
                - fieldPath: .maxPromptLength
                  message: must be less than maxLength
                  rule: '!has(self.maxPromptLength) || self.maxPromptLength < (has(self.maxLength) ? self.maxLength : 8192)'
              loss:
                description: The training objective.
                properties:
                  type:
                    default: sigmoid
                    description: The loss. sigmoid is the original DPO loss, and the others for pairs are named as in TRL,
                      besides dpop. simpo and orpo need no reference. sft takes rows with one answer, and kto takes answers
                      that are labelled good or bad.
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
                    - dpop
                    - simpo
                    - orpo
                    - kto
                    type: string
                  terms:
                    items:
                      description: One of the losses in a sum.
                      properties:
                        type:
                          description: The loss, as in loss.type.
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
                          - dpop
                          - simpo
                          - orpo
                          type: string
                        weight:
                          default: 1
                          description: What it is multiplied by.
                          exclusiveMinimum: true
                          type: number
                          minimum: 0
                      required:
                      - type
                      type: object
                    maxItems: 8
                    minItems: 1
                    type: array
                    description: A weighted sum of losses for pairs, in place of type.
                  beta:
                    default: 0.1
                    description: DPO's beta, which scales the log-probability ratios in the loss. The higher it is, the closer
                      the model stays to the reference model. SimPO's paper uses 2 to 2.5. In ORPO it is lambda, the weight
                      of the odds ratio.
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  labelSmoothing:
                    default: 0
                    description: The share of preference labels that are assumed to be wrong, below 0.5. It applies to the
                      robust, udpo, aot, aot_unpaired and simpo losses, and exo_pair needs it above 0.
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    maximum: 1
                  sftWeight:
                    default: 0
                    description: 'The weight of a supervised term that is added to a loss for pairs: the chosen answers''
                      negative log-likelihood per token, as in RPO.'
                    minimum: 0
                    type: number
                  ldAlpha:
                    maximum: 1
                    minimum: 0
                    type: number
                    description: 'LD-DPO''s control of length: the weight of the tokens by which a pair''s longer answer outlasts
                      the shorter one. Default: 1, which is plain DPO.'
                  gamma:
                    minimum: 0
                    type: number
                    description: 'For simpo: the margin by which the chosen answer''s reward is to beat the rejected one''s.
                      Default: 0.5.'
                  dpopLambda:
                    minimum: 0
                    type: number
                    description: 'For dpop: the weight of the penalty on a chosen answer that is less likely than under the
                      reference. Default: 50.'
                  desirableWeight:
                    exclusiveMinimum: true
                    type: number
                    description: 'For kto: the weight of the answers that are labelled good. Default: 1.'
                    minimum: 0
                  undesirableWeight:
                    exclusiveMinimum: true
                    type: number
                    description: 'For kto: the weight of the answers that are labelled bad. Default: 1.'
                    minimum: 0
                  routerAuxWeight:
                    default: 0
                    description: For a mixture-of-experts model, the weight of the router's load-balancing loss. It affects
                      the gradient, and is left out of the reported loss.
                    minimum: 0
                    type: number
                type: object
                x-kubernetes-validations:
                - fieldPath: .terms
                  message: cannot be set together with type
                  rule: '!has(self.terms) || self.type == ''sigmoid'''
                - fieldPath: .labelSmoothing
                  message: must be less than 0.5
                  rule: '!has(self.labelSmoothing) || self.labelSmoothing < 0.5'
                - fieldPath: .labelSmoothing
                  message: 'has no effect on this type of loss. Use one of: robust, udpo, exo_pair, aot, aot_unpaired, simpo'
                  rule: '!has(self.labelSmoothing) || self.labelSmoothing <= 0.0 || (has(self.terms) ? self.terms.exists(term,
                    term.type in [''robust'', ''udpo'', ''exo_pair'', ''aot'', ''aot_unpaired'', ''simpo'']) : has(self.type)
                    && self.type in [''robust'', ''udpo'', ''exo_pair'', ''aot'', ''aot_unpaired'', ''simpo''])'
                - fieldPath: .labelSmoothing
                  message: must be above 0 for exo_pair; its paper uses 0.001
                  rule: '!(has(self.terms) ? self.terms.exists(term, term.type in [''exo_pair'']) : has(self.type) && self.type
                    in [''exo_pair'']) || self.labelSmoothing > 0.0'
                - fieldPath: .sftWeight
                  message: does not apply to kto
                  rule: '!(has(self.terms) ? self.terms.exists(term, term.type in [''kto'']) : has(self.type) && self.type
                    in [''kto'']) || self.sftWeight <= 0.0'
                - fieldPath: .ldAlpha
                  message: applies only to DPO and its variants, and not to sft, kto, simpo or orpo
                  rule: '!has(self.ldAlpha) || !((has(self.terms) ? self.terms.exists(term, term.type in [''simpo'', ''orpo'',
                    ''kto'']) : has(self.type) && self.type in [''simpo'', ''orpo'', ''kto'']) || (has(self.terms) ? self.terms.all(term,
                    term.type == ''sft'') : self.type == ''sft''))'
                - fieldPath: .gamma
                  message: applies only to the simpo loss
                  rule: '!has(self.gamma) || (has(self.terms) ? self.terms.exists(term, term.type in [''simpo'']) : has(self.type)
                    && self.type in [''simpo''])'
                - fieldPath: .dpopLambda
                  message: applies only to the dpop loss
                  rule: '!has(self.dpopLambda) || (has(self.terms) ? self.terms.exists(term, term.type in [''dpop'']) : has(self.type)
                    && self.type in [''dpop''])'
                - fieldPath: .desirableWeight
                  message: applies only to the kto loss
                  rule: '!has(self.desirableWeight) || (has(self.terms) ? self.terms.exists(term, term.type in [''kto''])
                    : has(self.type) && self.type in [''kto''])'
                - fieldPath: .undesirableWeight
                  message: applies only to the kto loss
                  rule: '!has(self.undesirableWeight) || (has(self.terms) ? self.terms.exists(term, term.type in [''kto''])
                    : has(self.type) && self.type in [''kto''])'
                default: {}
              lora:
                description: Train a LoRA adapter. Write {} for the defaults. With neither lora nor lisa, all weights train.
                properties:
                  rank:
                    description: 'The rank of the adapter''s matrices, which is r in PEFT. Default: 16.'
                    maximum: 65536
                    minimum: 1
                    type: integer
                  alpha:
                    description: 'The adapter''s output is scaled by alpha / rank. Default: 32.'
                    exclusiveMinimum: true
                    type: number
                    minimum: 0
                  rsLora:
                    type: boolean
                    description: 'Rank-stabilized LoRA, which is use_rslora in PEFT: scale by alpha / sqrt(rank) instead.
                      Default: false. Default: None.'
                  dropout:
                    description: 'Dropout on the adapter''s input. Fused experts train without it. Default: 0.'
                    exclusiveMaximum: true
                    minimum: 0
                    type: number
                    maximum: 1
                  targetModules:
                    description: 'Names of the language model''s modules or experts'' weights to adapt, such as q_proj. all-linear
                      means its linear layers and its experts, but no router and no output head. Default: [all-linear].'
                    items:
                      maxLength: 253
                      minLength: 1
                      type: string
                    maxItems: 256
                    minItems: 1
                    type: array
                  modulesToSave:
                    description: 'Names of modules to train in full and save with the adapter, such as embed_tokens. Tied
                      weights stay tied. Default: [].'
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
              lisa:
                description: Train only a few layers at a time, drawn at random (LISA). Write {} for the defaults.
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
                    description: Steps between random draws of the layers that train.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                type: object
              online:
                description: 'Train with online DPO: at each step the model generates two answers to each prompt, and a judge
                  picks the better one.'
                properties:
                  judge:
                    description: What picks the better of the two answers. Set exactly one kind.
                    properties:
                      similarity:
                        description: Prefer the answer that is closer, by edit similarity, to a ground-truth column.
                        properties:
                          column:
                            description: The column with the ground-truth answer, as text or as messages.
                            maxLength: 253
                            minLength: 1
                            type: string
                        required:
                        - column
                        type: object
                      rewardModel:
                        description: Prefer the answer that a reward model scores higher.
                        properties:
                          source:
                            description: A sequence-classification model with one output, or a LoRA adapter that makes one,
                              as a Hub id or a folder.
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
                      python:
                        description: Prefer the answer that your own Python function scores higher.
                        properties:
                          function:
                            description: The function, as FILE.py:NAME. It has the signature of TRL's reward functions. FILE
                              is a pvc:// or s3:// location or a path, or with configMap, a key of that ConfigMap.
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
                      http:
                        description: Ask a language model behind an OpenAI-compatible API which answer is better. It is asked
                          in both orders, against position bias.
                        properties:
                          url:
                            description: The base URL of an OpenAI-compatible API, such as http://judge:8000/v1. With Azure's
                              ?api-version=, the key goes in the header api-key.
                            maxLength: 1024
                            minLength: 1
                            type: string
                          model:
                            description: The model's name at that API.
                            maxLength: 253
                            minLength: 1
                            type: string
                          apiKeySecret:
                            description: The Secret that holds the API key. Pods get it as the variable DPOJOB_JUDGE_API_KEY
                              or, for evaluation.judge, DPOJOB_EVALUATION_JUDGE_API_KEY. For `dpojob run`, set that variable
                              yourself.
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
                          instructions:
                            maxLength: 65536
                            minLength: 1
                            type: string
                            description: 'The criteria that the judge is told to compare answers by. Default: being more correct,
                              helpful and honest.'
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
                            description: Extra fields for the body of each request, such as max_tokens. temperature is 0,
                              unless it is set here or the server refuses it. A field that is null is left out.
                          timeoutSeconds:
                            default: 60
                            description: How long to wait for each reply.
                            maximum: 3600
                            minimum: 1
                            type: integer
                          retries:
                            default: 5
                            description: How often a request is retried after a timeout, a lost connection, or HTTP 408, 409,
                              429 or 5xx.
                            maximum: 100
                            minimum: 0
                            type: integer
                          concurrency:
                            default: 16
                            description: The most requests in flight at once, over all ranks. Each rank may always have one,
                              even if that is more.
                            maximum: 1024
                            minimum: 1
                            type: integer
                        required:
                        - url
                        - model
                        type: object
                        x-kubernetes-validations:
                        - fieldPath: .url
                          message: must be http://HOST/PATH or https://HOST/PATH, with no user or password, and no query but
                            api-version
                          rule: self.url.matches('^https?://[^/@?# ]+(/[^?# ]*)?([?]api-version=[-.A-Za-z0-9]+)?$')
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .similarity
                      message: set exactly one of similarity, rewardModel, python, http
                      rule: '(has(self.similarity) ? 1 : 0) + (has(self.rewardModel) ? 1 : 0) + (has(self.python) ? 1 : 0)
                        + (has(self.http) ? 1 : 0) == 1'
                  maxNewTokens:
                    default: 128
                    description: The most tokens to generate for an answer. A prompt must fit in data.maxLength minus this.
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
                    description: 'Under ZeRO-3, whether each rank holds the whole model while it generates. That is much faster,
                      takes more memory, and does not change the answers, apart from rounding in 16 bits. Default: true where
                      the model fits.'
                required:
                - judge
                type: object
              training:
                description: Batch size, length of the run, and optimizer.
                properties:
                  globalBatchSize:
                    default: 32
                    description: Pairs in one optimizer step, over all ranks; for sft and kto, rows; with online, prompts.
                      Gradient accumulation is automatic, so this does not depend on the number of GPUs. Where pairs make
                      trees, it is the mean of a step.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                  microBatchTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'The most tokens that one rank takes in a micro-batch, which is one forward pass. A longer
                      pair runs alone. It changes memory and speed, and the result only with lora.dropout or loss.routerAuxWeight.
                      Default: what the trainer estimates to fit, up to 16384 on GPUs, and on CPUs 1024, or 4096 with data.pairing:
                      all.'
                  epochs:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'The number of epochs. Default: 1, unless maxSteps is set.'
                  maxSteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: The number of optimizer steps, in place of epochs. The data is repeated as often as needed.
                  evalEverySteps:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Evaluate on the held-out data every this many steps, as well as at the start and the end.
                  packing:
                    default: true
                    description: Concatenate the pairs of a micro-batch with no padding, and compute each prompt once for
                      both of its answers. It changes memory and speed, not the result. A model that does not allow it gets
                      padded rows.
                    type: boolean
                  learningRate:
                    exclusiveMinimum: true
                    type: number
                    description: 'The peak learning rate. Default: 5e-7, or 5e-6 with lora. For loss.type: sft it is 2e-5,
                      or 2e-4 with lora.'
                    minimum: 0
                  optimizer:
                    default: adamw
                    description: The optimizer. Its other settings, such as betas and epsilon, are torch's defaults.
                    enum:
                    - adamw
                    - rmsprop
                    type: string
                  schedule:
                    default: cosine
                    description: How the learning rate decays after warm-up.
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
                    description: Warm-up as a share of all steps, in place of warmupSteps. Warm-up always ends before the
                      last step.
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
                    description: The dtype of weights and activations. auto is bf16 on GPUs that support it, and fp32 elsewhere.
                    enum:
                    - auto
                    - bf16
                    - fp16
                    - fp32
                    type: string
                  gradientCheckpointing:
                    type: boolean
                    description: 'Recompute activations in the backward pass, to save memory. It changes the result only as
                      microBatchTokens does. Default: on only if the micro-batch that fits without it is estimated to be too
                      small, and then only in as many layers as needed. After the job has run out of memory, it is on in all
                      layers.'
                  offloadActivations:
                    type: boolean
                    description: 'Recompute activations in all layers, and keep each layer''s input in host memory until the
                      backward pass. It changes the result only as microBatchTokens does. Default: false.'
                  sequenceParallel:
                    maximum: 1024
                    minimum: 1
                    type: integer
                    description: 'How many ranks share each packed row, for pairs that are too long for one. It must divide
                      the number of ranks and the model''s attention heads. It changes memory and speed, and the result only
                      as microBatchTokens does. Default: 1.'
                  seed:
                    default: 42
                    description: The seed for the order of the pairs, LoRA's initial weights and dropout, LISA's choice of
                      layers, and online sampling. It does not change which rows are held out, so runs with different seeds
                      can be compared.
                    maximum: 4294967295
                    minimum: 0
                    type: integer
                  resumeFrom:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: A checkpoint of another run to start from, such as pvc://work/run1/checkpoints/step-00000200.
                      The job takes its weights, optimizer state, reference and step, and may have more steps, another learning
                      rate or other data. A job resumes from its own checkpoints without this.
                  reportTo:
                    default: []
                    description: 'Experiment trackers to send the metrics to: any of tensorboard, wandb and mlflow. Each sees
                      one run across restarts. Configure them with their usual environment variables, in workers.env.'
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
                - fieldPath: .offloadActivations
                  message: 'needs gradientCheckpointing. Remove gradientCheckpointing: false'
                  rule: '!has(self.offloadActivations) || !self.offloadActivations || !has(self.gradientCheckpointing) ||
                    self.gradientCheckpointing'
                - fieldPath: .sequenceParallel
                  message: 'needs packed rows. Remove packing: false'
                  rule: '!has(self.sequenceParallel) || self.sequenceParallel == 1 || self.packing'
                - fieldPath: .resumeFrom
                  message: must be pvc://CLAIM/PATH, s3://BUCKET/KEY or a path, and a PATH or KEY cannot contain '..'
                  rule: '!has(self.resumeFrom) || !self.resumeFrom.contains(''://'') || (self.resumeFrom.matches(''^(pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/]+)*/?)$'')
                    && !self.resumeFrom.matches(''/[.][.](/|$)''))'
                default: {}
              evaluation:
                description: At the start and at each evaluation the model answers a few prompts, and the job fails if they
                  have collapsed. That happens without this section, too.
                properties:
                  prompts:
                    default: 16
                    description: 'How many prompts the model answers: held-out ones, or training prompts if there are too
                      few. 0 turns the answers off. They change no weight.'
                    maximum: 1024
                    minimum: 0
                    type: integer
                  maxNewTokens:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: 'The most tokens to generate for an answer. Default: enough for most of the data''s answers,
                      from 16 to 256.'
                  judge:
                    description: What compares each answer with the starting model's, to give a win rate. Set exactly one
                      kind.
                    properties:
                      similarity:
                        description: Prefer the answer that is closer, by edit similarity, to a ground-truth column.
                        properties:
                          column:
                            description: The column with the ground-truth answer, as text or as messages.
                            maxLength: 253
                            minLength: 1
                            type: string
                        required:
                        - column
                        type: object
                      rewardModel:
                        description: Prefer the answer that a reward model scores higher.
                        properties:
                          source:
                            description: A sequence-classification model with one output, or a LoRA adapter that makes one,
                              as a Hub id or a folder.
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
                      python:
                        description: Prefer the answer that your own Python function scores higher.
                        properties:
                          function:
                            description: The function, as FILE.py:NAME. It has the signature of TRL's reward functions. FILE
                              is a pvc:// or s3:// location or a path, or with configMap, a key of that ConfigMap.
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
                      http:
                        description: Ask a language model behind an OpenAI-compatible API which answer is better. It is asked
                          in both orders, against position bias.
                        properties:
                          url:
                            description: The base URL of an OpenAI-compatible API, such as http://judge:8000/v1. With Azure's
                              ?api-version=, the key goes in the header api-key.
                            maxLength: 1024
                            minLength: 1
                            type: string
                          model:
                            description: The model's name at that API.
                            maxLength: 253
                            minLength: 1
                            type: string
                          apiKeySecret:
                            description: The Secret that holds the API key. Pods get it as the variable DPOJOB_JUDGE_API_KEY
                              or, for evaluation.judge, DPOJOB_EVALUATION_JUDGE_API_KEY. For `dpojob run`, set that variable
                              yourself.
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
                          instructions:
                            maxLength: 65536
                            minLength: 1
                            type: string
                            description: 'The criteria that the judge is told to compare answers by. Default: being more correct,
                              helpful and honest.'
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
                            description: Extra fields for the body of each request, such as max_tokens. temperature is 0,
                              unless it is set here or the server refuses it. A field that is null is left out.
                          timeoutSeconds:
                            default: 60
                            description: How long to wait for each reply.
                            maximum: 3600
                            minimum: 1
                            type: integer
                          retries:
                            default: 5
                            description: How often a request is retried after a timeout, a lost connection, or HTTP 408, 409,
                              429 or 5xx.
                            maximum: 100
                            minimum: 0
                            type: integer
                          concurrency:
                            default: 16
                            description: The most requests in flight at once, over all ranks. Each rank may always have one,
                              even if that is more.
                            maximum: 1024
                            minimum: 1
                            type: integer
                        required:
                        - url
                        - model
                        type: object
                        x-kubernetes-validations:
                        - fieldPath: .url
                          message: must be http://HOST/PATH or https://HOST/PATH, with no user or password, and no query but
                            api-version
                          rule: self.url.matches('^https?://[^/@?# ]+(/[^?# ]*)?([?]api-version=[-.A-Za-z0-9]+)?$')
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .similarity
                      message: set exactly one of similarity, rewardModel, python, http
                      rule: '(has(self.similarity) ? 1 : 0) + (has(self.rewardModel) ? 1 : 0) + (has(self.python) ? 1 : 0)
                        + (has(self.http) ? 1 : 0) == 1'
                  onDegeneration:
                    default: fail
                    description: 'What happens if the answers or the chosen answers'' likelihood have collapsed: the job fails
                      as Degenerated, or it goes on with a warning.'
                    enum:
                    - fail
                    - continue
                    type: string
                type: object
                x-kubernetes-validations:
                - fieldPath: .prompts
                  message: must be above 0 with judge or maxNewTokens
                  rule: self.prompts > 0 || !(has(self.judge) || has(self.maxNewTokens))
              zero:
                description: How DeepSpeed ZeRO shards the model over the ranks. A rank is one training process, usually one
                  for each GPU.
                properties:
                  stage:
                    default: 3
                    description: 'The ZeRO stage, which says what is sharded over the ranks: 0 nothing, 1 the optimizer''s
                      state, 2 the gradients too, and 3 the weights too.'
                    maximum: 3
                    minimum: 0
                    type: integer
                  offloadOptimizer:
                    default: false
                    description: Keep the optimizer's state in CPU memory, to save GPU memory. Needs stage 1 or above.
                    type: boolean
                  offloadParameters:
                    default: false
                    description: Keep the weights in CPU memory, to save GPU memory. Needs stage 3.
                    type: boolean
                  overrides:
                    default: {}
                    description: DeepSpeed settings, as in its JSON configuration, to merge over those that dpojob generates.
                      The keys for batch size, gradient accumulation, averaging and clipping, the optimizer, the scheduler,
                      precision, activation checkpointing, the ZeRO stage and the offload devices are refused, because dpojob
                      sets them.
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
              workers:
                description: 'The pods that train: how many, their GPUs and their environment.'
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
                    description: 'Ranks (training processes) in each pod. Default: gpusPerReplica, or 1 on CPUs.'
                  image:
                    maxLength: 1024
                    minLength: 1
                    type: string
                    description: 'The trainer''s container image. Default: trainer.image in the Helm chart''s values.'
                  resources:
                    description: CPU, memory and other resources of each pod. GPUs come from gpusPerReplica.
                    properties:
                      requests:
                        additionalProperties:
                          pattern: ^[+]?([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                        maxProperties: 256
                        type: object
                        description: What each pod is guaranteed. The requested cores are divided among its ranks, as threads.
                      limits:
                        additionalProperties:
                          pattern: ^[+]?([0-9]+([.][0-9]*)?|[.][0-9]+)([KMGTPE]i|[numkMGTPE]|[eE][-+]?[0-9]+)?$
                          x-kubernetes-int-or-string: true
                        maxProperties: 256
                        type: object
                        description: What each pod may use at most.
                    type: object
                  env:
                    items:
                      description: An environment variable.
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
                          description: Where to read its value.
                          properties:
                            secretKeyRef:
                              description: A key of a Secret.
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
                            configMapKeyRef:
                              description: A key of a ConfigMap.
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
                            fieldRef:
                              description: A field of the pod.
                              properties:
                                fieldPath:
                                  description: A field of the pod, such as spec.nodeName.
                                  maxLength: 253
                                  minLength: 1
                                  type: string
                              required:
                              - fieldPath
                              type: object
                          type: object
                      required:
                      - name
                      type: object
                      x-kubernetes-validations:
                      - fieldPath: .valueFrom
                        message: cannot be set together with value
                        rule: '!(has(self.value) && has(self.valueFrom))'
                    maxItems: 256
                    type: array
                    description: Environment variables for the trainer, such as HF_TOKEN. They override those that dpojob
                      sets.
                  envFrom:
                    items:
                      description: A Secret or a ConfigMap to read variables from.
                      properties:
                        secretRef:
                          description: A Secret whose keys become variables.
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
                        configMapRef:
                          description: A ConfigMap whose keys become variables.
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
                    description: 'An existing ServiceAccount for the pods, such as one with a cloud identity. It is given
                      the right to update this job''s status. Default: one that is created for the job.'
                  scratch:
                    description: 'A volume for downloads and caches, which pods and jobs may share. Default: the pod''s home,
                      on the node''s disk.'
                    properties:
                      persistentVolumeClaim:
                        description: A claim that all the pods can mount. It keeps downloads across restarts and jobs.
                        properties:
                          claimName:
                            description: The claim's name, in the job's namespace.
                            maxLength: 253
                            minLength: 1
                            type: string
                        required:
                        - claimName
                        type: object
                      nfs:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: An NFS share, as in a pod's volumes. It keeps downloads across restarts and jobs.
                      hostPath:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: A folder on each node, as in a pod's volumes, that user 10001 can write. It keeps downloads
                          for that node.
                      ephemeral:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: A new claim for each pod, as in a pod's volumes. It adds disk space, and is deleted with
                          the pod.
                      emptyDir:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        description: A folder for each pod, as in a pod's volumes. It is deleted with the pod.
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .persistentVolumeClaim
                      message: set exactly one of persistentVolumeClaim, nfs, hostPath, ephemeral, emptyDir
                      rule: '[has(self.persistentVolumeClaim), has(self.nfs), has(self.hostPath), has(self.ephemeral), has(self.emptyDir)].exists_one(it,
                        it)'
                  podTemplate:
                    type: object
                    x-kubernetes-preserve-unknown-fields: true
                    description: A pod template, with metadata and spec, that is merged over the one that dpojob generates.
                      Use it for tolerations, node selectors or more volumes. The container's name is trainer.
                required:
                - gpusPerReplica
                type: object
                x-kubernetes-validations:
                - fieldPath: .processesPerReplica
                  message: cannot exceed gpusPerReplica, because each rank needs a GPU of its own
                  rule: '!has(self.processesPerReplica) || self.gpusPerReplica == 0 || self.processesPerReplica <= self.gpusPerReplica'
              timeouts:
                description: How long the job waits for pods to start, for progress, and for a shutdown.
                properties:
                  startupSeconds:
                    default: 1800
                    description: How long the pods may take to be scheduled, start and connect to each other, at each start
                      or restart of the job. Time in a Kueue queue, or held back by a policy or a quota, does not count.
                    maximum: 604800
                    minimum: 1
                    type: integer
                  stallSeconds:
                    default: 300
                    description: How long the job may go without progress before it counts as stalled. Progress is any small
                      piece of work on any rank, such as a forward pass or a row of data read.
                    maximum: 604800
                    minimum: 1
                    type: integer
                  shutdownSeconds:
                    default: 120
                    description: How long the ranks have after SIGTERM to finish their step, finish any checkpoint that is
                      being written, and save a new one. If they need longer, the job later resumes from the newest complete
                      checkpoint.
                    maximum: 604800
                    minimum: 1
                    type: integer
                type: object
                default: {}
              checkpoint:
                description: How often checkpoints are saved. One is always saved at the last step, and after SIGTERM.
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
                    description: How many of the newest checkpoints to keep. An old one is deleted only after a newer one
                      is complete. Those of the last sound step and of output.best are kept as well.
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                type: object
                default: {}
              output:
                description: Where the results go.
                properties:
                  destination:
                    description: 'The folder for the trained model, the adapter, checkpoints, metrics and the last status:
                      pvc://CLAIM/PATH, s3://BUCKET/KEY or a path. It holds one run, and a job that finds its own checkpoints
                      there resumes.'
                    maxLength: 1024
                    minLength: 1
                    type: string
                  mergeAdapter:
                    type: boolean
                    description: 'With lora, also export the model with the adapter merged into it. Default: true.'
                  dtype:
                    default: auto
                    description: 'The dtype of the exported weights. auto is the training precision. Choose the dtype that
                      the model will be served in: a server that casts the weights down as it loads them can round a small
                      update away.'
                    enum:
                    - auto
                    - bf16
                    - fp16
                    - fp32
                    type: string
                  best:
                    description: Export the weights of the best evaluation at which the model was sound, in place of the last
                      step's. Needs training.evalEverySteps. Write {} for the defaults.
                    properties:
                      metric:
                        default: loss
                        description: The held-out metric that decides. The best loss is the lowest, and of the others the
                          highest. winRate needs a judge, and score needs online with a judge that gives scores.
                        enum:
                        - loss
                        - rewardAccuracy
                        - rewardMargin
                        - likelihoodAccuracy
                        - winRate
                        - score
                        type: string
                      patience:
                        maximum: 2147483647
                        minimum: 1
                        type: integer
                        description: 'Stop training after this many evaluations in a row that are no better than the best.
                          Default: train to the end.'
                    type: object
                  hub:
                    description: Also upload the export to the Hugging Face Hub, with the token in HF_TOKEN. The right to
                      do so is checked before step 1, and the job succeeds only once the export is there.
                    properties:
                      repo:
                        description: The repository, as OWNER/NAME. It is created before step 1 if it does not exist.
                        maxLength: 193
                        type: string
                      private:
                        default: true
                        description: Whether the repository is private. One that exists with the other visibility is refused,
                          and never changed.
                        type: boolean
                      overwrite:
                        default: false
                        description: Replace a model or a model card in the repository that this run did not upload. It stays
                          in the repository's history. Without this, a repository that holds another model is refused.
                        type: boolean
                    required:
                    - repo
                    type: object
                    x-kubernetes-validations:
                    - fieldPath: .repo
                      message: must be OWNER/NAME, each of letters, digits, '_' and single inner '-' or '.', and not end in
                        .git
                      rule: self.repo.matches('^[A-Za-z0-9_]([-A-Za-z0-9_.]{0,94}[A-Za-z0-9_])?/[A-Za-z0-9_]([-A-Za-z0-9_.]{0,94}[A-Za-z0-9_])?$')
                        && !self.repo.matches('--|[.][.]|[.]git$')
                required:
                - destination
                type: object
                x-kubernetes-validations:
                - fieldPath: .destination
                  message: must be pvc://CLAIM/PATH, s3://BUCKET/KEY or a path, and a PATH or KEY cannot contain '..'
                  rule: '!has(self.destination) || !self.destination.contains(''://'') || (self.destination.matches(''^(pvc://[a-z0-9]([-a-z0-9]*[a-z0-9])?([.][a-z0-9]([-a-z0-9]*[a-z0-9])?)*(/.*)?|s3://[A-Za-z0-9][-A-Za-z0-9_.]*(/[^/]+)*/?)$'')
                    && !self.destination.matches(''/[.][.](/|$)''))'
              runPolicy:
                description: Suspension, restarts and deadlines. These can change at any time.
                properties:
                  suspend:
                    default: false
                    description: 'Set it to true to pause the job: it saves a checkpoint and its pods are deleted. Set it
                      to false to resume.'
                    type: boolean
                  maxRestarts:
                    default: 3
                    description: How many times the job may restart after a failure. Preemption and suspension do not count.
                    maximum: 10000
                    minimum: 0
                    type: integer
                  activeDeadlineSeconds:
                    maximum: 2147483647
                    minimum: 1
                    type: integer
                    description: Fail the job once it has been active for this long, over all its restarts. Time spent queued
                      or suspended does not count.
                  ttlSecondsAfterFinished:
                    maximum: 2147483647
                    minimum: 0
                    type: integer
                    description: Delete the DPOJob this long after it has succeeded or failed. The files at output.destination
                      stay.
                type: object
                default: {}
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
            - fieldPath: .model.quantization
              message: 'needs lora, because quantized weights cannot train. Add lora: {}, or remove it'
              rule: has(self.lora) || !has(self.model.quantization)
            - fieldPath: .reference.sync
              message: cannot average an adapter into another model. Remove lora, reference.source or reference.sync
              rule: '!(has(self.lora) && has(self.reference) && has(self.reference.source) && has(self.reference.sync))'
            - fieldPath: .loss
              message: kto, simpo, orpo and ldAlpha do not work with online. Use DPO or one of its variants
              rule: '!has(self.online) || !(has(self.loss.ldAlpha) || (has(self.loss.terms) ? self.loss.terms.exists(term,
                term.type in [''simpo'', ''orpo'', ''kto'']) : has(self.loss.type) && self.loss.type in [''simpo'', ''orpo'',
                ''kto'']))'
            - fieldPath: .output.mergeAdapter
              message: applies only with lora
              rule: has(self.lora) || !has(self.output.mergeAdapter)
            - fieldPath: .online.maxNewTokens
              message: must be less than data.maxLength, to leave room for the prompt
              rule: '!has(self.online) || self.online.maxNewTokens < (has(self.data.maxLength) ? self.data.maxLength : 8192)'
            - fieldPath: .online.gatherWeights
              message: applies only with zero.stage 3
              rule: '!has(self.online) || !has(self.online.gatherWeights) || self.zero.stage == 3'
            - fieldPath: .training.sequenceParallel
              message: must divide the number of ranks, which is workers.replicas times the ranks in each pod
              rule: '!has(self.training.sequenceParallel) || (self.workers.replicas * (has(self.workers.processesPerReplica)
                ? self.workers.processesPerReplica : self.workers.gpusPerReplica > 0 ? self.workers.gpusPerReplica : 1)) %
                self.training.sequenceParallel == 0'
            - fieldPath: .training.evalEverySteps
              message: needs data.eval or data.evalFraction
              rule: '!has(self.training.evalEverySteps) || has(self.data.eval) || has(self.data.evalFraction)'
            - fieldPath: .output.best
              message: needs training.evalEverySteps, to have evaluations to choose from
              rule: '!has(self.output.best) || has(self.training.evalEverySteps)'
            - fieldPath: .output.best.metric
              message: winRate needs evaluation.judge or online
              rule: '!has(self.output.best) || self.output.best.metric != ''winRate'' || has(self.online) || (has(self.evaluation)
                && has(self.evaluation.judge))'
            - fieldPath: .output.best.metric
              message: score needs online, with a judge other than http
              rule: '!has(self.output.best) || self.output.best.metric != ''score'' || (has(self.online) && !has(self.online.judge.http))'
            - rule: has(self.model) == has(oldSelf.model) && (!has(self.model) || self.model == oldSelf.model)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .model
            - rule: has(self.reference) == has(oldSelf.reference) && (!has(self.reference) || self.reference == oldSelf.reference)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .reference
            - rule: has(self.data.train) == has(oldSelf.data.train) && (!has(self.data.train) || self.data.train == oldSelf.data.train)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .data.train
            - rule: has(self.data.mix) == has(oldSelf.data.mix) && (!has(self.data.mix) || self.data.mix == oldSelf.data.mix)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .data.mix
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
            - rule: has(self.data.pairing) == has(oldSelf.data.pairing) && (!has(self.data.pairing) || self.data.pairing ==
                oldSelf.data.pairing)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .data.pairing
            - rule: has(self.data.minScoreGap) == has(oldSelf.data.minScoreGap) && (!has(self.data.minScoreGap) || self.data.minScoreGap
                == oldSelf.data.minScoreGap)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .data.minScoreGap
            - rule: has(self.data.maxSamples) == has(oldSelf.data.maxSamples) && (!has(self.data.maxSamples) || self.data.maxSamples
                == oldSelf.data.maxSamples)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .data.maxSamples
            - rule: has(self.data.applyChatTemplate) == has(oldSelf.data.applyChatTemplate) && (!has(self.data.applyChatTemplate)
                || self.data.applyChatTemplate == oldSelf.data.applyChatTemplate)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .data.applyChatTemplate
            - rule: has(self.data.chatTemplateKwargs) == has(oldSelf.data.chatTemplateKwargs) && (!has(self.data.chatTemplateKwargs)
                || self.data.chatTemplateKwargs == oldSelf.data.chatTemplateKwargs)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .data.chatTemplateKwargs
            - rule: (!has(self.data.maxLength) && has(oldSelf.data.maxLength) && oldSelf.data.maxLength == 1024) || (has(self.data.maxLength)
                == has(oldSelf.data.maxLength) && (!has(self.data.maxLength) || self.data.maxLength == oldSelf.data.maxLength))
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
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.training.offloadActivations) == has(oldSelf.training.offloadActivations)
                && (!has(self.training.offloadActivations) || self.training.offloadActivations == oldSelf.training.offloadActivations))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .training.offloadActivations
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.training.sequenceParallel) == has(oldSelf.training.sequenceParallel)
                && (!has(self.training.sequenceParallel) || self.training.sequenceParallel == oldSelf.training.sequenceParallel))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .training.sequenceParallel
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
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.evaluation) == has(oldSelf.evaluation)
                && (!has(self.evaluation) || self.evaluation == oldSelf.evaluation))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .evaluation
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
            - rule: has(self.output.best) == has(oldSelf.output.best) && (!has(self.output.best) || self.output.best == oldSelf.output.best)
              message: 'cannot change: delete the DPOJob and apply it again'
              fieldPath: .output.best
            - rule: oldSelf.runPolicy.suspend || self.runPolicy.suspend || (has(self.output.hub) == has(oldSelf.output.hub)
                && (!has(self.output.hub) || self.output.hub == oldSelf.output.hub))
              message: 'cannot change unless the job is suspended: set runPolicy.suspend to true first'
              fieldPath: .output.hub
          status:
            description: How far the job has come.
            properties:
              phase:
                description: Where the job is. Succeeded and Failed are final.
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
              message:
                type: string
                description: What the job is doing or waiting for.
              conditions:
                items:
                  description: A standard Kubernetes condition.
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
                description: When the operator first saw the job. This is before any wait in a queue.
              completionTime:
                format: date-time
                type: string
                description: When it succeeded or failed.
              resolved:
                description: The values chosen for the defaults that depend on other fields.
                properties:
                  image:
                    type: string
                    description: The trainer image.
                  processesPerReplica:
                    description: Ranks (training processes) in each pod.
                    type: integer
                  learningRate:
                    description: The peak learning rate.
                    type: number
                  epochs:
                    type: integer
                    description: The number of epochs, unless maxSteps is set.
                  maxLength:
                    type: integer
                    description: data.maxLength, if the job began with it set.
                  microBatchTokens:
                    description: 'The limit on the tokens in one micro-batch. It is halved each time that the job runs out
                      of memory. If the spec sets none, the trainer may choose fewer: status.training.microBatchTokens has
                      its choice.'
                    type: integer
                  gradientCheckpointing:
                    description: A fallback, for when the trainer cannot estimate its memory and so cannot choose whether
                      to use gradient checkpointing. status.training.gradientCheckpointing has the value in use.
                    type: boolean
                  checkpointEverySeconds:
                    type: integer
                    description: The time between checkpoints.
                  lora:
                    description: The settings of a new LoRA adapter. An adapter from model.adapter keeps its own.
                    properties:
                      rank:
                        description: 'The rank of the adapter''s matrices, which is r in PEFT. Default: 16.'
                        maximum: 65536
                        minimum: 1
                        type: integer
                      alpha:
                        description: 'The adapter''s output is scaled by alpha / rank. Default: 32.'
                        exclusiveMinimum: true
                        type: number
                        minimum: 0
                      rsLora:
                        type: boolean
                        description: 'Rank-stabilized LoRA, which is use_rslora in PEFT: scale by alpha / sqrt(rank) instead.
                          Default: false. Default: None.'
                      dropout:
                        description: 'Dropout on the adapter''s input. Fused experts train without it. Default: 0.'
                        exclusiveMaximum: true
                        minimum: 0
                        type: number
                        maximum: 1
                      targetModules:
                        description: 'Names of the language model''s modules or experts'' weights to adapt, such as q_proj.
                          all-linear means its linear layers and its experts, but no router and no output head. Default: [all-linear].'
                        items:
                          maxLength: 253
                          minLength: 1
                          type: string
                        maxItems: 256
                        minItems: 1
                        type: array
                      modulesToSave:
                        description: 'Names of modules to train in full and save with the adapter, such as embed_tokens. Tied
                          weights stay tied. Default: [].'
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
                  mergeAdapter:
                    type: boolean
                    description: With lora, whether the merged model is written.
                required:
                - processesPerReplica
                - learningRate
                - microBatchTokens
                - gradientCheckpointing
                type: object
              lastFailure:
                description: Why the job failed, or why it last started again.
                properties:
                  reason:
                    description: A fixed word for the kind of failure, such as BadData.
                    type: string
                  message:
                    description: What happened, and what to do about it.
                    type: string
                  rank:
                    type: integer
                    description: The rank that failed first, or for Stalled, the one that the others wait for.
                  pod:
                    type: string
                    description: The pod that failed first.
                  tokens:
                    type: integer
                    description: 'For OutOfMemory: the tokens in the largest micro-batch, or 0 if a smaller micro-batch would
                      not help.'
                required:
                - reason
                - message
                type: object
              training:
                description: Progress and metrics, written by the trainer.
                properties:
                  attempt:
                    type: integer
                    description: The attempt that wrote this. The first is 1, and each restart or resumption begins another.
                  activity:
                    description: What the trainer is doing.
                    enum:
                    - Loading
                    - Rehearsing
                    - Training
                    - Evaluating
                    - Checkpointing
                    - Exporting
                    - Uploading
                    - Done
                    type: string
                  objective:
                    type: string
                    description: 'The loss: dpo, or else its type, or the types of its terms.'
                  step:
                    type: integer
                    description: Steps finished.
                  totalSteps:
                    type: integer
                    description: Steps in the whole run.
                  microBatchTokens:
                    type: integer
                    description: The most tokens in one micro-batch, in this attempt.
                  gradientCheckpointing:
                    type: boolean
                    description: Whether this attempt uses gradient checkpointing.
                  etaSeconds:
                    type: integer
                    description: Time left until the last step.
                  heartbeatTime:
                    format: date-time
                    type: string
                    description: When rank 0 last reported progress, such as a finished step. It stands still while that rank
                      is stuck.
                  metrics:
                    description: Metrics of the last step.
                    properties:
                      loss:
                        type: number
                        description: The mean loss of a pair. For kto it is that of an answer, and for sft that of a token.
                      perplexity:
                        type: number
                        description: 'For sft: the exponential of the answers'' negative log-likelihood per token.'
                      rewardAccuracy:
                        type: number
                        description: The share of pairs whose chosen answer has the higher implicit reward, which is beta
                          times its log-probability ratio to the reference. Before training every pair ties, so it is 0. For
                          simpo and orpo, a reward is beta times the mean log-probability of a token. For kto, each good answer
                          is compared with each bad one.
                      rewardMargin:
                        type: number
                        description: The mean of the chosen answer's reward minus the rejected one's.
                      rewardChosen:
                        type: number
                        description: The mean reward of a chosen answer. Below 0, the model finds those answers less likely
                          than the reference does.
                      rewardRejected:
                        type: number
                        description: The mean reward of a rejected answer.
                      logpChosen:
                        type: number
                        description: The mean log-probability of a whole chosen answer.
                      logpRejected:
                        type: number
                        description: The mean log-probability of a whole rejected answer.
                      rewardAccuracyLow:
                        type: number
                        description: 'In an evaluation: the lower end of the 95% interval of rewardAccuracy.'
                      rewardAccuracyHigh:
                        type: number
                        description: 'In an evaluation: the upper end of that interval.'
                      lengthAccuracy:
                        type: number
                        description: 'In an evaluation: the accuracy of the rule that the longer answer wins. Equal lengths
                          count half.'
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
                        description: 'Online: an estimate of the KL divergence from the reference. It is the mean, over the
                          answers, of an answer''s log-probability minus the reference''s. For kto it is the same over mismatched
                          answers, and at least 0.'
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
                      sources:
                        items:
                          description: An evaluation of the held-out rows of one source in data.mix.
                          properties:
                            mix:
                              description: The source's place in data.mix, from 0.
                              type: integer
                            loss:
                              type: number
                              description: Their mean loss.
                            perplexity:
                              type: number
                              description: 'For sft: their perplexity.'
                            rewardAccuracy:
                              type: number
                              description: Their reward accuracy.
                            rewardMargin:
                              type: number
                              description: Their reward margin.
                          required:
                          - mix
                          type: object
                        type: array
                        description: 'In an evaluation with data.mix and data.evalFraction: the figures of each source.'
                      gradNorm:
                        type: number
                        description: The gradient's norm before clipping.
                      learningRate:
                        type: number
                        description: The learning rate that the step used.
                      tokensPerSecond:
                        type: number
                        description: Throughput in tokens of prompts and answers, over all ranks, with each prompt counted
                          once.
                    type: object
                  evalMetrics:
                    description: Metrics of the last evaluation.
                    properties:
                      loss:
                        type: number
                        description: The mean loss of a pair. For kto it is that of an answer, and for sft that of a token.
                      perplexity:
                        type: number
                        description: 'For sft: the exponential of the answers'' negative log-likelihood per token.'
                      rewardAccuracy:
                        type: number
                        description: The share of pairs whose chosen answer has the higher implicit reward, which is beta
                          times its log-probability ratio to the reference. Before training every pair ties, so it is 0. For
                          simpo and orpo, a reward is beta times the mean log-probability of a token. For kto, each good answer
                          is compared with each bad one.
                      rewardMargin:
                        type: number
                        description: The mean of the chosen answer's reward minus the rejected one's.
                      rewardChosen:
                        type: number
                        description: The mean reward of a chosen answer. Below 0, the model finds those answers less likely
                          than the reference does.
                      rewardRejected:
                        type: number
                        description: The mean reward of a rejected answer.
                      logpChosen:
                        type: number
                        description: The mean log-probability of a whole chosen answer.
                      logpRejected:
                        type: number
                        description: The mean log-probability of a whole rejected answer.
                      rewardAccuracyLow:
                        type: number
                        description: 'In an evaluation: the lower end of the 95% interval of rewardAccuracy.'
                      rewardAccuracyHigh:
                        type: number
                        description: 'In an evaluation: the upper end of that interval.'
                      lengthAccuracy:
                        type: number
                        description: 'In an evaluation: the accuracy of the rule that the longer answer wins. Equal lengths
                          count half.'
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
                        description: 'Online: an estimate of the KL divergence from the reference. It is the mean, over the
                          answers, of an answer''s log-probability minus the reference''s. For kto it is the same over mismatched
                          answers, and at least 0.'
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
                      sources:
                        items:
                          description: An evaluation of the held-out rows of one source in data.mix.
                          properties:
                            mix:
                              description: The source's place in data.mix, from 0.
                              type: integer
                            loss:
                              type: number
                              description: Their mean loss.
                            perplexity:
                              type: number
                              description: 'For sft: their perplexity.'
                            rewardAccuracy:
                              type: number
                              description: Their reward accuracy.
                            rewardMargin:
                              type: number
                              description: Their reward margin.
                          required:
                          - mix
                          type: object
                        type: array
                        description: 'In an evaluation with data.mix and data.evalFraction: the figures of each source.'
                    type: object
                  answerMetrics:
                    description: How the model answered at the last check.
                    properties:
                      prompts:
                        default: 0
                        description: How many prompts it answered.
                        type: integer
                      maxNewTokens:
                        type: integer
                        description: The most tokens that an answer could have.
                      endRate:
                        type: number
                        description: The share of answers that end within maxNewTokens.
                      startEndRate:
                        type: number
                        description: The same for the starting model.
                      repetition:
                        type: number
                        description: The mean share of an answer's runs of four tokens that it has used before.
                      startRepetition:
                        type: number
                        description: The same for the starting model.
                      answerLength:
                        type: number
                        description: The mean number of tokens in an answer.
                      startAnswerLength:
                        type: number
                        description: The same for the starting model.
                      tokenLogp:
                        type: number
                        description: The mean log-probability of a token of the chosen answers, in a few fixed pairs. Online
                          training has none.
                      startTokenLogp:
                        type: number
                        description: The same for the starting model.
                      winRate:
                        type: number
                        description: 'With evaluation.judge: the share of answers that beat the starting model''s. A tie counts
                          half.'
                      collapse:
                        type: string
                        description: The evidence that the model has collapsed. A sound model has none.
                    type: object
                  bestStep:
                    type: integer
                    description: 'With output.best: the step of the best evaluation so far. Once the job is done, evalMetrics
                      and answerMetrics are this step''s.'
                  curve:
                    items:
                      description: One point of the training curve.
                      properties:
                        step:
                          description: The last of the steps that this point covers. They begin after the previous point.
                          type: integer
                        loss:
                          type: number
                          description: The mean loss of those steps.
                        rewardAccuracy:
                          type: number
                          description: The mean reward accuracy of those steps.
                      required:
                      - step
                      type: object
                    maxItems: 48
                    type: array
                    description: The loss and reward accuracy of the run so far, averaged down to a few points.
                  data:
                    description: How many rows were read, used, truncated and dropped.
                    properties:
                      rows:
                        description: Rows read, from all sources together.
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
                        description: Rows left out, by reason, such as tooLong or controlTokens. `kubectl dpo status` says
                          what each means.
                        type: object
                      sources:
                        items:
                          description: What became of the rows of one source in data.mix.
                          properties:
                            rows:
                              description: Rows read.
                              type: integer
                            train:
                              description: Pairs to train on.
                              type: integer
                            perEpoch:
                              description: Pairs that an epoch takes, by the source's weight.
                              type: integer
                            eval:
                              description: Held-out pairs.
                              type: integer
                            dropped:
                              additionalProperties:
                                type: integer
                              description: Rows left out, by reason.
                              type: object
                          required:
                          - rows
                          - train
                          - perEpoch
                          - eval
                          - dropped
                          type: object
                        type: array
                        description: 'With data.mix: the counts of each source, in its order.'
                    required:
                    - rows
                    - train
                    - eval
                    - truncated
                    - dropped
                    type: object
                  judgements:
                    description: 'Online: how many prompts so far were decided, tied or failed.'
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
                  checkpoint:
                    type: string
                    description: Where the newest complete checkpoint is.
                  model:
                    type: string
                    description: Where the exported model is; with mergeAdapter off, the adapter.
                  report:
                    type: string
                    description: Where report.html is.
                  upload:
                    description: 'With output.hub: how far the upload has come.'
                    properties:
                      repo:
                        description: The repository.
                        type: string
                      bytes:
                        type: integer
                        description: The size of the files that have arrived, or that travel with the commit.
                      totalBytes:
                        type: integer
                        description: The size of all the files.
                      commit:
                        type: string
                        description: The commit that holds the export, once it is there and verified.
                    required:
                    - repo
                    type: object
                  warnings:
                    items:
                      type: string
                    type: array
                    description: Problems that did not stop the job but may spoil its result, each with a remedy.
                type: object
            type: object
        x-kubernetes-validations:
        - fieldPath: .metadata.name
          message: must be at most 52 characters, to fit in the pods' host names
          rule: size(self.metadata.name) <= 52
        - fieldPath: .metadata.name
          message: must be lower-case letters, digits and '-', starting with a letter, because it becomes a host name
          rule: self.metadata.name.matches('^[a-z]([-a-z0-9]*[a-z0-9])?$')
