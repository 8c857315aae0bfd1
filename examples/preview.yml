# A GitHub Actions workflow that comments on a pull request with its plan, and fails if the policies
# refuse it, or if it deletes a pool and lacks the label `deletes-pools`.
# Copy it to .github/workflows/, and set the variables and the secret that it names.
name: Preview the TPU fleet

on:
  pull_request:
    types: [opened, synchronize, reopened, labeled, unlabeled]

permissions:
  contents: read
  id-token: write
  pull-requests: write

concurrency:
  group: tpu-preview-${{ github.event.pull_request.number }}
  cancel-in-progress: true

jobs:
  preview:
    runs-on: ubuntu-latest
    env:
      STACK: prod
      PULUMI_BACKEND_URL: ${{ vars.PULUMI_BACKEND_URL }}
      PULUMI_CONFIG_PASSPHRASE: ${{ secrets.PULUMI_CONFIG_PASSPHRASE }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: pulumi/actions@v6 # With no command, it only installs Pulumi.
      # A preview runs the pull request's code, so this account should only be able to read.
      - uses: google-github-actions/auth@v3
        with:
          workload_identity_provider: ${{ vars.WORKLOAD_IDENTITY_PROVIDER }}
          service_account: ${{ vars.PREVIEW_SERVICE_ACCOUNT }}
      - name: Install
        run: python -m venv .venv && .venv/bin/pip install -r requirements.txt
      - name: Preview
        id: preview
        run: |
          status=0
          .venv/bin/tpu-pools preview --stack "$STACK" --markdown --fail-on-delete > plan.md || status=$?
          echo "status=$status" >> "$GITHUB_OUTPUT"
          [ -s plan.md ] || echo "The preview failed; see the job's log." > plan.md
      - name: Comment
        env:
          GH_TOKEN: ${{ github.token }}
          NUMBER: ${{ github.event.pull_request.number }}
        run: gh pr comment "$NUMBER" --body-file plan.md --edit-last --create-if-none
      - name: Gate
        env:
          STATUS: ${{ steps.preview.outputs.status }}
          MAY_DELETE: ${{ contains(github.event.pull_request.labels.*.name, 'deletes-pools') }}
        run: |
          [ "$STATUS" = 0 ] || { [ "$STATUS" = 3 ] && [ "$MAY_DELETE" = true ]; }
